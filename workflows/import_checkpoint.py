"""From an official-format checkpoint to an artifact."""

from flytekit import workflow

from k3.tasks import launch, stages


@workflow
def import_checkpoint(source: str, site: str = "") -> str:
    """Check a checkpoint and copy it into the store, shard by shard.

    Args:
        source: The checkpoint's URL or Hub name, or a folder that the tasks can read.
        site: A site's name, URL or YAML in braces. Empty takes the registered one.
    """
    return launch.finish(stages.adopt(launch.start_import(source, site)))
