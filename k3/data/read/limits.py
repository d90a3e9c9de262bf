"""What no user's file may exceed."""

from k3.errors import UserError

RECORD_SIZE = 2**25
"""Characters of a text record; bytes of a page or a picture."""
TOO_LARGE = "over the limit of 32 MiB a record"
NESTING = 64
TOO_DEEP = f"nested over the limit of {NESTING} levels"
EXPANSION, FREE_BYTES = 200, 2**26
"""A file may decompress to this many times its size, beyond that many bytes."""
MAX_BROKEN = 0.01
"""The default for the share of broken records that is borne."""


def check_expansion(url: str, unpacked: int, packed: int) -> None:
    if unpacked > FREE_BYTES + EXPANSION * packed:
        raise UserError(
            f"{url}: {packed:,} bytes decompress to {unpacked:,}, over the limit of 64 MiB plus "
            f"{EXPANSION} times the size; if that is as it should be, decompress the file first"
        )
