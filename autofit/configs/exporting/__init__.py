"""From a winner to a framework's config, or to a script."""
