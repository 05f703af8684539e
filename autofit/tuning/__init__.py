"""A user's live trainer: copying it out, inspecting it, and changing it."""
