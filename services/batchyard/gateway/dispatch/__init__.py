"""Sends a request's items to the stages, and collects the replies."""
