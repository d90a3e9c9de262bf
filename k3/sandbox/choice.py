"""The backend that a site asks for, and what happens where it cannot be had."""

import functools
import logging
import pkgutil
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass

from k3.config.sandbox import SandboxConfig
from k3.errors import UserError
from k3.sandbox.bubblewrap import Bubblewrap
from k3.sandbox.process import Fresh, Kept, unisolated
from k3.sandbox.sandbox import Backend, Command, Execution, Limits, Sandbox, SandboxError

FIRST_WAIT = 0.1

_log = logging.getLogger(__name__)
_choosing = threading.Lock()


def open_sandbox(
    config: SandboxConfig,
    files: Mapping[str, str | bytes] | None = None,
    limits: Limits | None = None,
    *,
    nano: bool = False,
) -> Sandbox:
    """`nano` marks the built-in tasks that may run where there is no isolation."""
    if not nano:
        require_isolation(config, "this task")
    choice = _choice(config)
    return Sandbox(
        _Retrying(choice.for_nano if nano else choice.backend, config.retries), files, limits
    )


def require_isolation(config: SandboxConfig, what: str) -> None:
    if obstacle := _choice(config).obstacle:
        raise UserError(
            f"{what} runs a model's programs, and they cannot be isolated here ({obstacle}). "
            "Install bubblewrap and allow user namespaces, or name a container service in the "
            "site's compute.sandbox.backend; set that to `unisolated` only if the programs may "
            "reach this machine's files and network"
        )


@dataclass(frozen=True)
class _Retrying:
    """A command leaves nothing behind but its result, so trying it again is safe."""

    backend: Backend
    retries: int

    def execute(self, command: Command) -> Execution:
        for attempt in range(self.retries):
            try:
                return self._attempt(command)
            except SandboxError as error:
                _log.warning("the sandbox failed, and is tried again: %s", error)
                time.sleep(FIRST_WAIT * 2**attempt)
        return self._attempt(command)

    def _attempt(self, command: Command) -> Execution:
        try:
            return self.backend.execute(command)
        except OSError as error:
            raise SandboxError(f"{type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class _Choice:
    backend: Backend
    for_nano: Backend
    obstacle: str | None = None
    """Why the backend is only a stand-in for the one that the site asked for."""


def _choice(config: SandboxConfig) -> _Choice:
    with _choosing:
        return _choose(config)


@functools.cache
def _choose(config: SandboxConfig) -> _Choice:
    if config.backend == "unisolated":
        return _Choice(Fresh(unisolated), Kept(unisolated))
    if config.backend != "bubblewrap":
        backend = _plug_in(config)
        return _Choice(backend, backend)
    bubblewrap = Bubblewrap(config.show, config.hide)
    if obstacle := bubblewrap.obstacle():
        _log.warning("programs are not isolated (%s), so only nano's tasks may run", obstacle)
        return _Choice(Fresh(unisolated), Kept(unisolated), obstacle)
    return _Choice(Fresh(bubblewrap.start), Kept(bubblewrap.start))


def _plug_in(config: SandboxConfig) -> Backend:
    try:
        backend: Backend = pkgutil.resolve_name(config.backend)(**config.options)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"compute.sandbox.backend: {config.backend}: {error}") from error
    if not callable(getattr(backend, "execute", None)):
        raise UserError(f"compute.sandbox.backend: {config.backend} has no method `execute`")
    return backend
