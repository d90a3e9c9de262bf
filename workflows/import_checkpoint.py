"""From an official-format checkpoint to an artifact."""

from flytekit import workflow

from k3.tasks import launch, stages


@workflow
def import_checkpoint(source: str, site: str = "") -> str:
    """Check a checkpoint and copy it into the store, shard by shard.

    Args:
        source: The checkpoint's folder, where the tasks can read it.
        site: A site's name or YAML. Empty takes the one that the tasks were registered with.
    """
    return launch.finish(stages.adopt(launch.start_import(source, site)))
