"""The charts, as plain dicts in the format of plotly."""
