"""The keys that several frameworks share."""
