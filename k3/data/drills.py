"""Tables of single sums, differences and products: the mathematics of a very small model.

Source code holds almost none of them, and a conversation spends sixty tokens of markup on each
few. They are the steps from which tasks are built, and never a task's whole problem.
"""

from random import Random

LARGEST = 45
FACTS = 200


def drill(rng: Random) -> str:
    """One document."""
    facts = []
    for _ in range(FACTS):
        digit = rng.randint(1, 9)
        other = rng.randint(0, LARGEST - digit)
        factor = rng.randint(1, LARGEST // digit)
        addition = f"{other}+{digit}={other + digit}"
        subtractions = [f"{other + digit}-{digit}={other}", f"{other + digit}-{other}={digit}"]
        product = f"{factor}*{digit}={factor * digit}"
        facts += rng.choices([addition, *subtractions, product], [3, 3, 3, 1])
    return ",".join(facts)
