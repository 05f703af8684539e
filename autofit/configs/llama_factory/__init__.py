"""LLaMA-Factory's config, for both of its trainers."""
