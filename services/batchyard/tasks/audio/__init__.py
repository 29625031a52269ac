"""The tasks that take audio."""
