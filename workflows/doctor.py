"""Whether a site's containers have what a run will need."""

from flytekit import workflow

from k3.tasks import doctor as checks


@workflow
def doctor(site: str = "", sets: list[str] = []) -> str:
    """Try the store, MLflow, devices, collectives, kernels, sandbox and engine where they are used.

    Args:
        site: A site's name, URL or YAML in braces. Empty takes the registered one.
        sets: Overrides of its keys, such as site.compute.engine.name=builtin.
    """
    found = checks.control(site, sets)
    # One after another, since two of them may each want every GPU.
    for container in (checks.data, checks.training, checks.on_policy, checks.sampling):
        found = container(found, site, sets)
    for name, entry in checks.ENTRIES.items():
        found = entry(found, site, sets, name)
    return checks.conclude(found)
