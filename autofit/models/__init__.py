"""Loading a model, and finding its parts by their structure, whatever the architecture."""
