"""A YAML or JSON file as text: reading its keys, and changing values in place."""
