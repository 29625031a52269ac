"""Keys, in the only form in which they leave the process that read them."""

import hashlib


def digest(key: bytes) -> str:
    """Space around a key does not count: `echo KEY | base64` adds a newline that no header can hold."""
    return hashlib.sha256(b"batchyard key:" + key.strip()).hexdigest()
