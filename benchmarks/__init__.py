"""Batchyard against a peer (`make bench`), many models in one pool (`pools`), and failures (`faults`)."""
