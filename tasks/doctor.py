"""The tasks of `doctor`: one in each kind of container, which adds to the findings so far."""

from k3.config import load_site
from k3.config.site import Kind
from k3.errors import UserError
from k3.pipeline.doctor import IN_CONTAINER, Finding, examine, examine_entry
from k3.tasks.task import SITE, for_entry, task, travels_as_json

travels_as_json(Finding)


def _examine(kind: Kind, site: str, sets: list[str]) -> list[Finding]:
    findings = examine(load_site(site, sets), IN_CONTAINER[kind])
    return [found.model_copy(update={"check": f"{kind}: {found.check}"}) for found in findings]


@task("control")
def control(site: str, sets: list[str]) -> list[Finding]:
    return _examine("control", site, sets)


@task("data")
def data(found: list[Finding], site: str, sets: list[str]) -> list[Finding]:
    return found + _examine("data", site, sets)


@task("training")
def training(found: list[Finding], site: str, sets: list[str]) -> list[Finding]:
    return found + _examine("training", site, sets)


@task("on_policy")
def on_policy(found: list[Finding], site: str, sets: list[str]) -> list[Finding]:
    return found + _examine("on_policy", site, sets)


@task("sampling")
def sampling(found: list[Finding], site: str, sets: list[str]) -> list[Finding]:
    return found + _examine("sampling", site, sets)


@task("on_policy")
def entry(found: list[Finding], site: str, sets: list[str], name: str) -> list[Finding]:
    return found + examine_entry(load_site(site, sets), name)


ENTRIES = {name: for_entry(entry, "on_policy", name) for name in SITE.stages}


@task("control")
def conclude(found: list[Finding]) -> str:
    """Fails, and so fails the execution, if any check did."""
    if failed := [finding for finding in found if not finding.ok]:
        lines = "\n".join(map(str, failed))
        raise UserError(f"{len(failed)} of {len(found)} checks failed:\n{lines}")
    return "\n".join(map(str, found))
