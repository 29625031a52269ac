"""From the bytes of a body to a call, within the limits."""
