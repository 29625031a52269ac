"""Records each request, and reports the state of the pools for `/status` and `/metrics`."""
