from random import Random

import pytest

from k3.config.compute import Compute
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling

GREEDY = Sampling(-1, temperature=0)


def text(seed, length):
    rng = Random(seed)
    return [rng.randrange(300) for _ in range(length)]


def ask(engine, prompt):
    (completion,) = engine.generate([Request(prompt, 3)], GREEDY)
    return completion


def opened(model, **settings):
    settings["serve"] = {"prefill_tokens": 4096, "long_prefill_tokens": 4096}
    return BuiltinEngine(model, Compute(engine=settings), serving=True)


def test_of_2800_matching_tokens_the_2560_before_a_state_are_reused(tiny, fed):
    engine, first = opened(tiny()), text(0, 2900)
    second = first[:2800] + text(1, 50)
    ask(engine, first)
    fed.clear()
    hit = ask(engine, second)
    assert (hit.cached, fed[0]) == (2560, 290)
    fresh = ask(opened(tiny(), prefix_cache_mb=0), second)
    assert (hit.tokens, fresh.cached) == (fresh.tokens, 0)
    assert hit.log_probs == pytest.approx(fresh.log_probs, abs=1e-5)


def test_blocks_without_a_state_are_no_hit_but_gain_one(tiny):
    engine, system = opened(tiny(), block_tokens=16), text(0, 40)
    assert [ask(engine, system + text(seed, 60)).cached for seed in (1, 2, 3)] == [0, 0, 32]


def test_equal_blocks_after_different_starts_do_not_match(tiny):
    engine, rest = opened(tiny(), block_tokens=16), text(0, 40)
    assert [ask(engine, text(seed, 16) + rest).cached for seed in (1, 2, 1)] == [0, 0, 56]


def test_a_hit_leaves_its_entry_unchanged_and_a_whole_prompt_needs_no_pass(tiny, fed):
    engine, prompt = opened(tiny()), text(0, 30)
    first = ask(engine, prompt)
    assert ask(engine, prompt + text(1, 9)).cached == 30
    fed.clear()
    again = ask(engine, prompt)
    assert fed == [1, 1]
    assert again.log_probs.tolist() == first.log_probs.tolist()
    assert (again.experts == first.experts).all()


def test_turns_share_their_blocks(tiny):
    engine, prompt = opened(tiny(), block_tokens=16), []
    for turn in range(6):
        prompt += text(turn, 45)
        prompt += ask(engine, prompt).tokens
    blocks = engine._scheduler.prefixes.near.blocks.values()
    assert sum(len(block[0]) for block in blocks) < len(prompt) + 6 * 2 * 16


@pytest.mark.parametrize(("host_mb", "cached"), [(1, 40), (0, 0)])
def test_evicted_entries_wait_in_the_host_pool(tiny, host_mb, cached):
    engine = opened(tiny(), block_tokens=16, prefix_cache_mb=0.06, host_pool_mb=host_mb)
    first = [ask(engine, text(seed, 40)) for seed in range(6)][0]  # noqa: RUF015
    near = engine._scheduler.prefixes.near
    held = [entry.state for entry in near.entries.values()]
    held += [part for block in near.blocks.values() for part in block]
    assert 0 < sum(part.untyped_storage().nbytes() for part in held) <= near.bytes <= 0.06 * 2**20
    again = ask(engine, text(0, 40))
    assert (again.cached, again.tokens) == (cached, first.tokens)
