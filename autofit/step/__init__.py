"""The training step: one Trainer mixin, and the grouping and weighing that it does."""
