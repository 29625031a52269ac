"""The commands for people. `check` runs a model here, and the others know a server only by its HTTP API."""
