"""The torch side of the built-in tasks. Each task's module has `load` and `samples`."""
