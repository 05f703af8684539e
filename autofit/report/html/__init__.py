"""Output for a browser: the page that `autofit show` writes, and the view in a notebook."""
