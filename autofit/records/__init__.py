"""Trials and runs as plain data, and their file."""
