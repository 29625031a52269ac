"""Keys, in the only form in which they leave the process that read them."""

import hashlib
from collections.abc import Iterable


def digest(key: bytes) -> str:
    """Space around a key does not count: `echo KEY | base64` adds a newline that no header can hold."""
    return hashlib.sha256(b"batchyard key:" + key.strip()).hexdigest()


def digests(values: Iterable[bytes]) -> tuple[str, ...]:
    """Of a Secret's values. A blank one is no key, or an empty header would open the model."""
    return tuple(sorted({digest(value) for value in values if value.strip()}))
