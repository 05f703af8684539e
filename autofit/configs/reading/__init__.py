"""From a framework's config to a search."""
