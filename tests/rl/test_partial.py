"""Rounds that pause their longest episodes, with a scripted model."""

import json
from contextlib import contextmanager
from random import Random

import numpy as np
import pytest
import toy_envs
from toy_engine import CHAT, Puppet, said, tally

from k3.config.compute import RayConfig
from k3.config.rl import RolloutsConfig
from k3.errors import UserError
from k3.rl import partial as stored
from k3.rl.budgets import Budgeted
from k3.rl.diagnostics import group_stats, means, transcripts
from k3.rl.episode import RolloutScheduler
from k3.rl.groups import Rewards
from k3.rl.hosts import open_hosts
from k3.rl.partial import PromptSource, Rollouts


def long_tail(number):
    turns = Random(number).choice([1, 1, 1, 2, 3, 9])
    return tally(turns=turns, picture=number % 5 == 0, forgets=number % 3 == 0)


def rollouts_on(hosts, assignment=long_tail, engine=None, size=(6, 3), rank=(0, 1), **settings):
    config = RolloutsConfig(**{"finish": 0.5} | settings)
    scheduler = RolloutScheduler(engine or Puppet(), CHAT, hosts, 1.0, config.tool_passes)
    return Rollouts(scheduler, PromptSource(assignment, *size, seed=0), config, *rank)


@contextmanager
def rollouts_of(*arguments, **settings):
    with open_hosts(None) as hosts:
        yield rollouts_on(hosts, *arguments, **settings)


def play(rollouts, rounds):
    played = []
    for index in rounds:
        rollouts.scheduler.engine.version = index
        played.append(rollouts.collect(index))
    return played


def essence(rounds):
    def of(t):
        parts = [(s.tokens, s.versions, s.log_probs, s.experts.tolist()) for s in t.segments]
        pictures = [(x.tobytes(), grid) for s in t.segments for x, grid in s.pictures]
        return parts, pictures, t.reward, t.spent, t.parsed, t.entropy

    return [[(g.number, [of(e.trajectory) for e in g.episodes]) for g in r] for r in rounds]


def by_number(rounds):
    return {
        g.number: [(e.trajectory.tokens, e.trajectory.reward) for e in g.episodes]
        for groups in rounds
        for g in groups
    }


def test_a_synchronous_round_plays_its_own_problems_to_their_end():
    with rollouts_of(finish=1) as rollouts:
        rounds = play(rollouts, range(3))
    assert [[g.number for g in r] for r in rounds] == np.arange(18).reshape(3, 6).tolist()
    assert not rollouts.groups


@pytest.mark.parametrize("finish", [0.01, 0.3, 0.75])
@pytest.mark.parametrize("tool_passes", [0, 5, None])
def test_pausing_changes_no_episode_and_loses_none(finish, tool_passes):
    with rollouts_of(finish=finish, tool_passes=tool_passes) as rollouts:
        rounds = play(rollouts, range(8))
    with rollouts_of(finish=1) as synchronous:
        whole = by_number(play(synchronous, range(9)))
    numbers = [g.number for groups in (*rounds, rollouts.groups) for g in groups]
    assert all(rounds) and sorted(numbers) == list(range(len(numbers)))
    assert any(g.first_step < index for index, groups in enumerate(rounds) for g in groups)
    assert by_number(rounds) == {number: whole[number] for number in by_number(rounds)}


def paused_once():
    """A reply of 200 thoughts, beside short ones."""
    turns = {False: said("1"), True: said("1", "m " * 100)}
    long = CHAT.tokenizer.media_pad
    engine = Puppet(lambda prompt, seed: turns[long in prompt])
    return engine, lambda number: tally(150, picture=number == 1), len(turns[False])


def test_a_paused_episode_goes_first_with_what_is_left_of_its_allowance():
    engine, assignment, short = paused_once()
    with rollouts_of(assignment, engine, size=(2, 1), tool_passes=0) as rollouts:
        play(rollouts, [0])
        ((episode,),) = (group.episodes for group in rollouts.groups)
        assert episode.written == short
        engine.requests.clear()
        play(rollouts, range(1, 12))
    assert engine.requests[0][1:] == (150 - short, episode.request().seed)
    assert (episode.written, episode.trajectory.spent, episode.done) == (150, 150, True)


def test_a_token_keeps_the_round_and_the_experts_that_sampled_it():
    engine, assignment, short = paused_once()
    with rollouts_of(assignment, engine, size=(2, 1), tool_passes=0) as rollouts:
        play(rollouts, range(2))
    (segment,) = rollouts.groups[0].episodes[0].trajectory.segments
    versions = np.array(segment.versions)[segment.sampled]
    assert versions[: short + 1].tolist() == [0] * short + [1]
    assert segment.experts[segment.sampled[1:], 0, 0].tolist() == versions.tolist()


def test_a_round_waits_for_groups_that_would_grow_too_stale():
    def oldest(limit):
        with rollouts_of(finish=0.2, max_staleness=limit) as rollouts:
            rounds = play(rollouts, range(20))
        return max(index - g.first_step for index, groups in enumerate(rounds) for g in groups)

    assert oldest(2) == 2 < oldest(None)


def test_cache_pressure_throttles_the_episodes_in_flight():
    def most(claim):
        with rollouts_of(engine=Puppet(claim=claim), finish=1) as rollouts:
            played = by_number(play(rollouts, [0]))
        return max(rollouts.scheduler.engine.loads), played

    (free, same), (tight, played), (one, _) = most(0), most(0.2), most(3)
    assert (free, tight) == (18, 5) and played == same
    assert one <= 2


@pytest.mark.parametrize("tool_passes", [200, None])
def test_the_engine_goes_on_while_a_tool_is_slow(tool_passes):
    turns = []

    def turn(prompt, seed):
        turns.append(seed)
        if len(turns) == 3 and tool_passes is None:
            toy_envs.RELEASED.set()
        return said("1", "m " * 20 * (CHAT.tokenizer.media_pad in prompt))

    def assignment(number):
        return tally(mood="slow") if number == 0 else tally(turns=2, picture=True)

    class Releasing(Puppet):
        def step(self):
            done = super().step()
            if tool_passes and not self.open:
                toy_envs.RELEASED.set()
            return done

    toy_envs.RELEASED.clear()
    with rollouts_of(assignment, Releasing(turn), (2, 1), finish=1, tool_passes=tool_passes) as r:
        assert [g.episodes[0].trajectory.reward for g in r.collect(0)] == [1, 1]


@pytest.mark.parametrize("cut", [1, 2, 5])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, cut):
    with rollouts_of() as rollouts:
        unbroken = essence(play(rollouts, range(9)))
    with rollouts_of() as rollouts:
        before = essence(play(rollouts, range(cut)))
        rollouts.save(tmp_path)
        assert any(e.started and not e.done for g in rollouts.groups for e in g.episodes)
        assert before + essence(play(rollouts, range(cut, 9))) == unbroken
    with rollouts_of() as rollouts:
        rollouts.restore(tmp_path)
        assert essence(play(rollouts, range(cut, 9))) == unbroken[cut:]
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}


def test_ranks_share_a_rounds_problems_and_another_number_takes_over_the_paused(tmp_path):
    trained, paused = [], []
    for rank in range(2):
        with rollouts_of(rank=(rank, 2)) as rollouts:
            trained += by_number(play(rollouts, range(3)))
            rollouts.save(tmp_path)
            paused += [group.number for group in rollouts.groups]
    later = []
    for rank in range(3):
        with rollouts_of(rank=(rank, 3), finish=1) as rollouts:
            rollouts.restore(tmp_path)
            later += by_number(play(rollouts, range(3, 5)))
    assert paused and set(paused) < set(later)
    assert len({*trained, *later}) == len(trained) + len(later)


def test_stored_values_come_back_as_they_were(tmp_path):
    value = {"array": [(1, "\ud800"), {"tuple": None, 3: float("inf")}], "Work": 2**63}
    stored.write(tmp_path / "a.json", value)
    assert stored.read(tmp_path / "a.json") == value
    with pytest.raises(UserError, match="must be JSON values"):
        stored.write(tmp_path / "b.json", {"state": {1}})
    (tmp_path / "a.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(UserError, match=r"a\.json: version"):
        stored.read(tmp_path / "a.json")


def test_actors_give_the_same_results_and_a_dead_one_masks_its_episodes(tmp_path):
    with rollouts_of() as rollouts:
        in_process = essence(play(rollouts, range(4)))
    with open_hosts(None, RayConfig(rollout_workers=2)) as hosts:
        first = rollouts_on(hosts)
        before = essence(play(first, range(2)))
        first.save(tmp_path)
        second = rollouts_on(hosts)
        second.restore(tmp_path)
        assert before + essence(play(second, range(2, 4))) == in_process

        def one(mood):
            return rollouts_on(hosts, lambda _: tally(mood=mood), size=(1, 1)).collect(0)[0]

        with pytest.raises(UserError) as raised:
            one("wrong")
        assert "Tally failed (a mistake of" in str(raised.value)
        assert not one("broken").kept and not one("fatal").kept
        assert one(None).kept


def graded(mood, budget=1000.0, judge=None, **content):
    assignment = tally(mood=mood, **content)
    pool = [Budgeted(assignment.problem, 1.0, 1.0)]
    sampler = Rewards(assignment.task, "max", pool, budget, 1, 12, 0, judge)
    engine = Puppet(lambda prompt, seed: said(str(seed % 3)))
    with rollouts_of(sampler.prompts.assignment, engine, (1, 12), finish=1) as rollouts:
        groups = rollouts.collect(4)
    return groups[0], sampler.grade(groups, None)[0]


def test_masked_episodes_are_in_no_baseline_and_no_mean():
    group, scored = graded("broken on 2")
    texts = [episode.trajectory.segments[0].messages[1].text for episode in group.episodes]
    zeros, ones, twos = map(texts.count, "012")
    mean = ones / (zeros + ones)
    assert twos and sorted((e.advantages[-1], e.weights[-1]) for e in scored.examples) == [
        (pytest.approx(-mean), zeros),
        (pytest.approx(1 - mean), ones),
    ]
    metrics = means([group_stats(group, 6, scored.measured)])
    assert metrics["success"] == metrics["reward"] == metrics["Tally/reward"] == pytest.approx(mean)
    assert (metrics["masked"], metrics["staleness"], metrics["entropy"]) == (twos / 12, 2, 0.5)
    assert (metrics["over_budget"], metrics["groups_without_signal"]) == (0, 0)
    shown = transcripts([group], CHAT)
    assert all(
        part in shown for part in ("reward 1\n", "reward 0\n", "masked: the sandbox is down")
    )


def test_a_group_over_budget_has_no_signal_and_says_so():
    group, scored = graded(None, budget=2)
    metrics = means([group_stats(group, 4, scored.measured)])
    assert not scored.examples
    assert [metrics[name] for name in ("reward", "over_budget", "groups_without_signal")] == [
        -1,
        1,
        1,
    ]


def test_work_that_only_a_judge_can_score_is_refused_without_one():
    with pytest.raises(UserError, match="only a judge"):
        graded(None, share=1)
