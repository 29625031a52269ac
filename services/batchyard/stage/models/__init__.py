"""The models that a stage process holds."""
