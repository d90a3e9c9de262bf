import pytest

from k3.config.load import load_recipe
from k3.model.size import measure


def test_the_full_size_recipe_counts_the_released_parameters():
    size = measure(load_recipe("k3-2.8t").model)
    assert (size.total, size.active) == (2_779_484_476_000, 104_189_612_640)
    assert size.vision == 401_214_464 + 46_144_512


@pytest.mark.parametrize(("name", "promised"), [("one-gpu", 1e9), ("one-node", 4e9)])
def test_a_gpu_recipe_has_the_size_that_it_promises(name, promised):
    assert measure(load_recipe(name).model).total == pytest.approx(promised, rel=0.1)
