"""Turns a network's outputs into answers. Each module also checks the parameters that shape its own."""
