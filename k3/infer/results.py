"""Batch inference that is divided among ranks, and whose finished results outlive the process."""

import hashlib
import json
import logging
import math
import time
from collections import ChainMap, defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from k3.errors import Stopped
from k3.model.parallel.mesh import RankGroup

FORMAT_VERSION = 1

Work = Callable[[Sequence[int]], Generator[Mapping[int, Any], None, None]]
"""Given the places of some items, it yields their results as they come. Each is a JSON value."""


class ResultLog(Protocol):
    def append(self, text: str) -> None: ...

    def appended(self) -> Iterable[str]: ...


@dataclass(frozen=True)
class ResultCache:
    """All ranks call its methods together. Without a `log` it keeps nothing."""

    log: ResultLog | None = None
    seconds: float = math.inf
    """Between two saves of one rank."""
    stopping: Callable[[], bool] = lambda: False
    scope: str = ""
    """Whose results these are, where several models share the log."""
    _known: dict[str, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    _saved: list[float] = field(default_factory=lambda: [time.monotonic()])

    @classmethod
    def resume(
        cls, log: ResultLog, ranks: RankGroup, seconds: float, stopping: Callable[[], bool]
    ) -> Self:
        """With all that earlier attempts saved, on however many ranks."""
        cache = cls(log, seconds, stopping)
        for entry in map(json.loads, ranks.first(list(log.appended()) if ranks.rank == 0 else [])):
            if (version := entry["version"]) == FORMAT_VERSION:
                cache._known[entry["key"]].update(entry["results"])
            else:
                logging.getLogger(__name__).warning(
                    "results that were saved in format %s are computed again", version
                )
        return cache

    def of(self, scope: str) -> Self:
        return replace(self, scope=scope)

    def due(self) -> bool:
        """Whether a `Work` that holds results back should yield them now. Any rank may ask."""
        return self.stopping() or time.monotonic() - self._saved[0] >= self.seconds

    def map(
        self,
        ranks: RankGroup,
        items: Sequence[object],
        work: Work,
        final: Callable[[Any], bool] = lambda result: True,
    ) -> list[Any]:
        """Every item's result. Each rank works on a share of those that are not yet known.

        The items' `repr` must say all that their results depend on, but for the model. A result
        that is not `final` is never saved.
        """
        digest = hashlib.sha256()
        for item in (self.scope, *items) if self.log and ranks.rank == 0 else ():
            digest.update(ascii(item).encode())
        key = ranks.first(digest.hexdigest())
        known = self._known.pop(key, {})
        missing = [place for place in range(len(items)) if place not in known]
        own: dict[int, Any] = {}
        unsaved: dict[int, Any] = {}
        with closing(work([missing[index] for index in ranks.share(len(missing))])) as found:
            for results in found:
                own |= results
                unsaved |= {place: result for place, result in results.items() if final(result)}
                if self.due():
                    self._save(key, unsaved)
                    if self.stopping():
                        break
        self._save(key, unsaved)
        shares = ranks.gather(None if self.stopping() else own)
        if None in shares:
            raise Stopped
        every = ChainMap(known, *filter(None, shares))
        return [every[place] for place in range(len(items))]

    def _save(self, key: str, results: dict[int, Any]) -> None:
        if self.log and results:
            entry = {"version": FORMAT_VERSION, "key": key, "results": list(results.items())}
            self.log.append(json.dumps(entry))
        results.clear()
        self._saved[0] = time.monotonic()
