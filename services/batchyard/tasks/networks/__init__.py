"""The torch side of the built-in tasks. A task's module has `load` and `samples`, as `Recipe` describes."""
