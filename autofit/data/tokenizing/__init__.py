"""From an example to tokens and labels."""
