"""Where a site runs a model's programs."""

from typing import Annotated

from pydantic import Field, JsonValue, NonNegativeInt

from k3.config.section import Section

AbsolutePath = Annotated[str, Field(pattern=r"^/")]


class SandboxConfig(Section):
    backend: str = Field("bubblewrap", pattern=r"^(bubblewrap|unisolated|[\w.]+:[\w.]+)$")
    """`bubblewrap`; `unisolated`, which lets programs reach this machine's files and network; or
    `package.module:Class`, a `k3.sandbox.Backend` of your own."""
    options: dict[str, JsonValue] = {}
    """Arguments of your own backend's class."""
    show: tuple[AbsolutePath, ...] = ()
    """Paths that bubblewrap shows, read-only, beside the system's programs and Python."""
    hide: tuple[AbsolutePath, ...] = ()
    """Folders that bubblewrap hides although they lie in one that it shows."""
    retries: NonNegativeInt = 2
    """Further attempts at a command when the sandbox itself fails."""

    def __hash__(self) -> int:
        """Backends and verdicts are remembered by it."""
        return hash(self.model_dump_json())
