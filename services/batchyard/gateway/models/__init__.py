"""The gateway's view of the models."""
