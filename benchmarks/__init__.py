"""Batchyard against a peer (`make bench`), and many models in one pool (`make bench-pools`)."""
