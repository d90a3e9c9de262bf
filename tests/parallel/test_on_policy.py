import pytest
from on_ranks import LENGTHS, compute
from rl_on_ranks import play, train

from k3 import checkpoint
from k3.cli.benchmarks.rollouts import baseline_model
from k3.config.compute import RayConfig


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


def test_four_ranks_share_a_sampler_and_equal_one_process_without(ranks, tmp_path):
    model, chat = baseline_model(compute(), 1)
    checkpoint.save(model, tmp_path)
    chat.save(tmp_path)
    expected, _ = play(tmp_path, compute())
    assert all(step["grad_norm"] > 0 for step in expected)
    site = compute(expert=2, pipeline=2).model_copy(update={"ray": RayConfig(samplers=1)})
    results = ranks(play, tmp_path, site)
    assert [numbers for _, numbers in results] == [[0, 3, 6], [1, 4, 7], [2, 5, 8], []]
    for curve, _ in results:
        for actual, step in zip(curve, expected, strict=True):
            assert actual == pytest.approx(step, rel=1e-3, abs=1e-4)
