"""Independent random streams from one seed."""

import hashlib


def derive(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
