"""The samplers, which choose the next candidate to screen, and what they learn from the trials so far."""
