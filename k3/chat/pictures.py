"""`k3.chat.images`, by the names of the first release."""

from k3.chat.images import (
    MAX_FRAMES,
    MAX_PATCHES,
    MAX_PATCHES_A_SIDE,
    MAX_PIXELS,
    MERGE,
    PATCH,
    patchify,
    png_bytes,
    token_count,
)
from k3.chat.images import read_image as read_picture

__all__ = [
    "MAX_FRAMES",
    "MAX_PATCHES",
    "MAX_PATCHES_A_SIDE",
    "MAX_PIXELS",
    "MERGE",
    "PATCH",
    "patchify",
    "png_bytes",
    "read_picture",
    "token_count",
]
