"""Looking at a model without training it: its task, its sizes, and what it supports."""
