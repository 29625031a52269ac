"""The parent of a stage process."""
