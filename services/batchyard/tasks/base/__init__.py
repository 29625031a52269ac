"""What all built-in tasks share: the base classes, batching, parameters and common answers."""
