import pytest
from on_ranks import LENGTHS, compute
from scattering import train


@pytest.mark.parametrize(
    ("mesh", "copies"),
    [({"data": 4}, 1), ({"expert": 2, "context": 2}, 2), ({"data": 2, "pipeline": 2}, 2)],
)
def test_an_example_goes_only_to_the_ranks_that_train_on_it(ranks, parent, mesh, copies):
    alone, results = train(parent, compute()), ranks(train, parent, compute(**mesh))
    for steps in results:
        for (metrics, received, packed), (expected, _, _) in zip(steps, alone, strict=True):
            assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-4)
            assert received == packed
    # The shortest also keeps a rank busy that has nothing else for a micro-batch.
    for length in sorted(LENGTHS[0])[1:]:
        assert sum(length in steps[0][1] for steps in results) == copies
