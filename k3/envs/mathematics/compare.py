"""A script that answers each line `[gold, given, seconds]` with math-verify's verdict."""

import json
import logging
import resource
import signal
import sys
from typing import Any

MEMORY_BYTES = 4 * 2**30


def main() -> None:
    from math_verify import LatexExtractionConfig, parse, verify
    from sympy import Basic, Eq

    def read(latex: str) -> Any:
        return parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig()], parsing_timeout=0)

    def hedges(readings: Any) -> bool:
        """Of an equation math-verify reads the right side alone, so `17 = 18` would be 18."""
        equations = (e for one in readings if isinstance(one, Basic) for e in one.atoms(Eq))
        return any(
            e.lhs.is_number and e.rhs.is_number and not verify(e.lhs, e.rhs, timeout_seconds=0)
            for e in equations
        )

    logging.disable(logging.WARNING)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "darwin":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    read("\\frac{1}{2}")  # The parser's slow start is not the first answer's fault.
    for line in sys.stdin:
        gold, given, seconds = json.loads(line)
        # Counts CPU time, which a busy machine does not stretch, and kills even inside C code.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        readings = read(given)
        verdict = verify(read(gold), readings, timeout_seconds=0) and not hedges(readings)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(bool(verdict)), flush=True)


if __name__ == "__main__":
    main()
