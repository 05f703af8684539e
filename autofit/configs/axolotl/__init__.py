"""axolotl's config."""
