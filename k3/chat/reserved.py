"""The 256 ids that end every vocabulary, and that no text can produce."""

from enum import IntEnum

RESERVED_IDS = 256


class Reserved(IntEnum):
    """The named ones, by their offset from the first reserved id."""

    BOS = 0
    EOS = 1
    END_OF_MSG = 2
    OPEN = 3
    CLOSE = 4
    SEP = 5
    MEDIA_BEGIN = 18
    MEDIA_CONTENT = 19
    MEDIA_END = 20
    MEDIA_PAD = 21
    UNK = 254
    PAD = 255

    @property
    def spelling(self) -> str:
        if self in (Reserved.BOS, Reserved.EOS, Reserved.UNK, Reserved.PAD):
            return f"[{self.name}]"
        return f"<|{self.name.lower()}|>"


def reserved_spellings(first_id: int) -> list[str]:
    spellings = [f"<|reserved_token_{first_id + offset}|>" for offset in range(RESERVED_IDS)]
    for token in Reserved:
        spellings[token] = token.spelling
    return spellings
