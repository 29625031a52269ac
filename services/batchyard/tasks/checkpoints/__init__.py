"""Reads a Hugging Face checkpoint's configuration, and decides which code may be imported for it."""
