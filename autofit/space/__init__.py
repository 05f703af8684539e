"""What can be tried: knobs, strategies, the rules between knobs, and rough costs."""
