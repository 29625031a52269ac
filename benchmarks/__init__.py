"""Batchyard against a peer, in one run on one machine: `make bench`."""
