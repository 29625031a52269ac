"""The tasks that take text."""
