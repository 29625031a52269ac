"""Batchyard against other servers, against the bare engine, and against itself as it grows."""
