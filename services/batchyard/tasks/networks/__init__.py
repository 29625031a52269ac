"""The torch side of the built-in tasks. A task's module has `load`, and `samples` if it is exported."""
