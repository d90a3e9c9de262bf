import sys
from pathlib import Path

import pytest

# Recipes and Ray's actors find the toy environments by import path, as they would a user's.
sys.path.append(str(Path(__file__).parent))


@pytest.fixture(scope="session")
def sft(tmp_path_factory):
    """A very small model that has learnt the chat format, and guesses at the benchmark's quiz."""
    from k3 import checkpoint
    from k3.cli.benchmarks.rollouts import baseline_model
    from k3.config.compute import Compute

    folder = tmp_path_factory.mktemp("sft")
    model, chat = baseline_model(Compute(), 80)
    checkpoint.save(model, folder)
    chat.save(folder)
    return folder
