"""Turns the bytes of a body into an `InferenceRequest`, within the size limits."""
