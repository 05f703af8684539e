"""What is tried on top of a confirmed winner: another attention backend, dynamic batching, and suggestions."""
