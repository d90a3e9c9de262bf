"""Takes updates to MLflow in order. While it cannot be reached, they wait in the store."""

import logging
import time
import uuid

from pydantic import ValidationError

from k3.artifacts.lease import lease
from k3.artifacts.volume import Volume
from k3.errors import UserError
from k3.lineage.update import Refused, RunIds, Update, Version

WAITING, REFUSED = "lineage/waiting", "lineage/refused"
RETRY_SECONDS = 60.0

_log = logging.getLogger(__name__)
_failed: dict[str, float] = {}
"""When each server last failed this process. Each try at a silent one costs a time-out."""


class Courier:
    def __init__(self, volume: Volume, uri: str) -> None:
        self._volume, self._uri = volume, uri
        self.ids = RunIds(volume)

    def send(self, update: Update) -> None:
        name = f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}.json"
        resting = time.monotonic() - _failed.get(self._uri, -RETRY_SECONDS) < RETRY_SECONDS
        if resting or self.catch_up() or not self._deliver(name, update, late=False):
            self._volume.write(f"{WAITING}/{name}", update.model_dump_json())

    def catch_up(self) -> int:
        """Delivers what waits, whichever run left it. Returns how many updates still wait."""
        volume = self._volume
        if not volume.names(WAITING):
            return 0
        with lease(volume, "lineage", lambda: None):
            names = volume.names(WAITING)
            for done, name in enumerate(names):
                raw = volume.read(f"{WAITING}/{name}") or b""
                try:
                    if not self._deliver(name, Update.model_validate_json(raw), late=True):
                        return len(names) - done
                except ValidationError:
                    self._set_aside(name, raw.decode(errors="replace"), "it cannot be read")
                volume.remove(f"{WAITING}/{name}")
        return 0

    def registered(self) -> list[Version]:
        """The registry, once it has heard of every release."""
        from k3.lineage.registry import versions
        from k3.lineage.tracker import connect

        unread = "MLflow cannot be reached, so the registered versions are unknown"
        if self.catch_up():
            raise UserError(unread)
        try:
            return list(versions(connect(self._uri)))
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{unread}: {_first_line(error)}") from error

    def _deliver(self, name: str, update: Update, *, late: bool) -> bool:
        """False if the update must wait."""
        from k3.lineage.tracker import deliver  # MLflow takes seconds to import.

        try:
            deliver(self._uri, update, self.ids, late=late)
        except UserError:
            raise
        except Refused as error:
            self._set_aside(name, update.model_dump_json(), str(error))
        except Exception as error:
            # MLflow's stores raise what their own clients do: requests, SQLAlchemy, botocore.
            if self._uri not in _failed:
                _log.warning(
                    "MLflow cannot be reached, so lineage waits in %s and catches up later: %s",
                    self._volume.url(WAITING),
                    _first_line(error),
                )
            _failed[self._uri] = time.monotonic()
            return False
        _failed.pop(self._uri, None)
        return True

    def _set_aside(self, name: str, content: str, cause: str) -> None:
        """It would else hold up all later updates for ever."""
        self._volume.write(f"{REFUSED}/{name}", content)
        _log.warning("%s was not logged: %s", self._volume.url(f"{REFUSED}/{name}"), cause)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
