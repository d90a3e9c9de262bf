"""What `k3 plan` must know of a site's devices."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, PositiveFloat

from k3.config.section import Section


def in_bytes(quantity: str) -> int:
    parts = re.fullmatch(r"(\d+(?:\.\d+)?)([MGT])(i?)", quantity)
    if not parts or not float(parts[1]):
        raise ValueError(f"`{quantity}` is no size as Kubernetes writes it, such as 80Gi or 512M")
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** ("MGT".index(parts[2]) + 2))


def _checked(quantity: str) -> str:
    in_bytes(quantity)
    return quantity


Quantity = Annotated[str, AfterValidator(_checked)]


class Hardware(Section):
    memory: Quantity | None = None
    """One device's memory; null asks this machine."""
    tflops: PositiveFloat | None = None
    """One device's peak rate in the site's precision, in TFLOP/s; null asks this machine."""
    training_share: float = Field(0.35, gt=0, le=1)
    """The share of that rate that forward and backward passes reach."""
    sampling_share: float = Field(0.05, gt=0, le=1)
    """The share that the engine reaches."""
    link_gb_per_second: PositiveFloat = 100.0
    """What one device can send to others in its node."""
    network_gb_per_second: PositiveFloat = 12.5
    """What one device can send to other nodes, while all of them send."""
