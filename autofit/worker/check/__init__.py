"""The gradient check: a candidate's step against the plain step, on the same rows."""
