import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

# Ranks import what they run by its plain name.
sys.path.append(str(Path(__file__).parent))


class Pool:
    """Four ranks, started once, that call the functions of `on_ranks` together."""

    def __init__(self):
        import on_ranks

        from k3.pipeline.ranks import TRAINING, launch

        self.pipe, theirs = multiprocessing.Pipe()
        work, compute = partial(on_ranks.serve, theirs), on_ranks.compute(data=4)
        preload = sorted(TRAINING)
        self.ended = ThreadPoolExecutor(1).submit(launch, work, compute, preload=preload)

    def __call__(self, function, *arguments, **keywords):
        """Each rank's result."""
        self.pipe.send(partial(function, *arguments, **keywords))
        while not self.pipe.poll(0.05):
            if self.ended.done():
                self.ended.result()
        return [pickle.loads(result) for result in self.pipe.recv()]

    def close(self):
        if not self.ended.done():
            self.pipe.send(None)
            self.ended.result()


@pytest.fixture(scope="session")
def pools():
    started = []
    yield started
    for pool in started:
        pool.close()


@pytest.fixture
def ranks(pools):
    if not pools or pools[-1].ended.done():
        pools.append(Pool())
    return pools[-1]


@pytest.fixture(scope="session")
def parent(tmp_path_factory):
    """A stored model with every part."""
    import on_ranks

    folder = on_ranks.store_parent(tmp_path_factory.mktemp("parent"))
    on_ranks.record_histograms(folder)
    return folder
