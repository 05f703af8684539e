"""Starts workers and talks to them: here, in a pool, or on Ray. It imports no torch."""
