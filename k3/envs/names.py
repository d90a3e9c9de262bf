"""Names for made-up worlds."""

from random import Random

FIRST_NAMES = """
Abel Amara Anton Asha Bao Bianca Boris Carmen Chidi Clara Dara Diego Edith Elias Emeka Farah Felix
Freya Goran Greta Hana Hugo Imani Ines Ivan Jamal Jonas Julia Kenji Kofi Lars Leila Lucia Malik Mara
Mateo Mei Nadia Nikos Noor Olga Omar Oscar Paola Pavel Priya Quinn Rafael Rania Rosa Sami Sanjay
Selma Tariq Tessa Tomas Uma Vera Viktor Wanda Xavier Yara Yusuf Zofia
""".split()  # noqa: SIM905

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


def coined(rng: Random, count: int) -> list[str]:
    """Different words that no model can have met."""
    words: dict[str, None] = {}
    while len(words) < count:
        words[("".join(rng.choices(_SYLLABLES, k=3)) + rng.choice("lnrsth")).capitalize()] = None
    return list(words)
