"""The tasks that take images."""
