"""What a run or a stage has to say. It is sent in batches, so that few steps wait for it."""

import json
import time
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Self

from pydantic import JsonValue

from k3.lineage.courier import Courier
from k3.lineage.update import Status, Update

FLUSH_SECONDS = 20.0


class Log:
    """As a context, it ends with the status that the block earned."""

    def __init__(self, courier: Courier, experiment: str, run: str, stage: str | None) -> None:
        self.courier = courier
        self._empty = Update(experiment=experiment, run=run, stage=stage, started=_now())
        self._next = self._empty.model_copy(deep=True)
        self._flushed = time.monotonic()
        self._step = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.flush("FINISHED")
            return
        try:
            self.flush("FAILED" if isinstance(error, Exception) else "KILLED")
        except OSError as later:
            error.add_note(f"Its lineage could not be written either: {later}")

    @property
    def mlflow_run_id(self) -> str | None:
        return self.courier.ids.get(self._empty.run, self._empty.stage)

    def describe(self, config: Mapping[str, JsonValue]) -> None:
        self._next.params |= config

    def tag(self, **tags: object) -> None:
        self._next.tags |= {name: str(value) for name, value in tags.items()}

    def descend_from(self, parents: Mapping[str, str]) -> None:
        self._next.parents |= parents

    def record(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Without a step, the metrics join the end of the curves."""
        self._step = self._step if step is None else step
        now = _now()
        self._next.points += ((name, float(v), now, self._step) for name, v in metrics.items())
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()

    def attach(self, name: str, content: str | Sequence[Mapping[str, JsonValue]]) -> None:
        if not isinstance(content, str):
            columns = list(dict.fromkeys(column for row in content for column in row))
            data = [[row.get(column) for column in columns] for row in content]
            content = json.dumps({"columns": columns, "data": data})
            self._next.tables.append(name)
        # Half a surrogate pair, which JSON input can hold, has no UTF-8.
        self._next.files[name] = content.encode(errors="replace").decode()

    def begin_making(self, address: str) -> None:
        """Call under the lease: whoever else claims to be making this artifact is dead."""
        self._next.makes = address
        self.flush("RUNNING")

    def register(self, url: str, key: str) -> None:
        self._next.release = url, key

    def flush(self, status: Status | None = None) -> None:
        self.courier.send(self._next.model_copy(update={"status": status, "sent": _now()}))
        self._next = self._empty.model_copy(deep=True)
        self._flushed = time.monotonic()


def _now() -> int:
    return time.time_ns() // 10**6
