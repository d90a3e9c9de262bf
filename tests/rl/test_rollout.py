"""Episodes, with a scripted model in place of a trained one."""

import json
import math
from random import Random

import numpy as np
import pytest
import toy_envs
from toy_engine import CHAT, Puppet, said, tally

from k3.config.rl import BudgetsConfig
from k3.config.tasks import DomainConfig, TasksConfig
from k3.data.read.conversations import read_conversations
from k3.envs import InfrastructureError, Task
from k3.envs.play import demonstration
from k3.envs.task import every_problem
from k3.errors import UserError
from k3.rl.budgets import measure_budgets, read_budgets, write_budgets
from k3.rl.rollout import Assignment, Player, Selection, collect, records


def script(*turns):
    remaining = iter(turns)
    return Puppet(lambda prompt, seed: next(remaining))


def setting(domain, env, max_tokens=900, seed=0):
    task = Task(domain, DomainConfig(envs=[{"name": env}], max_tokens=max_tokens))
    (problem,) = task.distinct("train", 1)
    shown = demonstration(problem, Random(seed))
    rendered = CHAT.render(shown.messages, tools=shown.tools, effort=shown.effort, prompt=False)
    edges = np.flatnonzero(np.diff(rendered.mask)) + 1
    turns = [part.tolist() for part in np.split(rendered.tokens, edges)[1::2]]
    return Assignment(task, problem, shown.effort), shown, rendered, turns


def test_an_agents_episode_is_token_for_token_what_sft_trains_on():
    assignment, _, rendered, turns = setting("agent", "ledger")
    engine = script(*turns)
    (t,) = Player(engine, CHAT).play([assignment], 0)
    assert (t.tokens, t.sampled) == (rendered.tokens, rendered.mask)
    assert (t.reward, t.parsed, t.spent) == (1, [True] * 3, sum(rendered.mask))
    allowances = [allowance for _, allowance, _ in engine.requests]
    assert allowances == [900, 900 - len(turns[0]), 900 - len(turns[0]) - len(turns[1])]


def test_only_thinking_counts_in_the_general_domain():
    assignment, shown, _, turns = setting("general", "arithmetic")
    (t,) = Player(script(*turns), CHAT).play([assignment], 0)
    assert t.spent == len(CHAT.tokenizer.encode(shown.messages[-1].thinking))


@pytest.mark.parametrize("spare", [0, 5])
def test_an_episode_that_runs_out_of_tokens_fails(spare):
    first = len(setting("agent", "ledger")[3][0])
    assignment, _, _, turns = setting("agent", "ledger", first + spare)
    (t,) = Player(script(*turns), CHAT).play([assignment], 0)
    assert (t.reward, t.spent, t.sampled[-1]) == (0, first + spare, True)


def test_every_environment_is_closed_however_its_episode_ends():
    toy_envs.OPEN.clear()
    endings = [tally(turns=2), tally(5, turns=2), tally(len(said("1")), turns=2)]
    closed_in_play = []

    def turn(prompt, seed):
        closed_in_play.append(len(toy_envs.OPEN))
        return said("1")

    Player(Puppet(turn), CHAT).episodes([*endings, tally(mood="broken"), tally(turns=5)], 0)
    assert closed_in_play[0] > 0 and min(closed_in_play) == 1 and not toy_envs.OPEN


def test_a_replaced_history_starts_a_segment_whose_old_replies_are_given():
    (t,) = Player(script(said("1"), said("0")), CHAT).play([tally(turns=2, forgets=True)], 0)
    first, second = t.examples()
    assert (first.weights.sum(), second.weights.sum(), t.reward) == (len(said("1")),) * 2 + (0.5,)
    assert "go" not in CHAT.tokenizer.decode(second.tokens)
    assert len(second.experts) == len(second.tokens) - 1


def test_a_failed_episode_is_played_again_and_samples_the_same():
    player, assignments = Player(Puppet(), CHAT), [tally(turns=3, mood="flaky")]
    (unbroken,) = player.play(assignments, 0)
    toy_envs.FAULTS[:] = ["once", "twice"]
    (again,) = player.play(assignments, 0)
    assert not toy_envs.FAULTS
    assert (again.tokens, again.reward, again.failure) == (unbroken.tokens, unbroken.reward, None)


def test_a_lasting_failure_is_never_a_reward():
    player, assignments = Player(Puppet(), CHAT), [tally(), tally(mood="broken")]
    sound, broken = (episode.trajectory for episode in player.episodes(assignments, 0))
    assert sound.failure is None and math.isnan(broken.reward)
    with pytest.raises(InfrastructureError, match="Tally failed 3 times: the sandbox is down"):
        player.play(assignments, 0)


def test_an_episode_that_outgrows_the_engine_is_masked_and_a_prompt_that_does_is_refused():
    def play(room):
        def turn(prompt, seed):
            if len(prompt) > room:
                raise UserError("the cache is too small")
            return said("1")

        return Player(Puppet(turn), CHAT).episodes([tally(turns=9), tally()], 0)

    assert [episode.trajectory.failure for episode in play(300)] == ["the cache is too small", None]
    with pytest.raises(UserError, match="too small"):
        play(3)


class Fixed:
    def __init__(self, mark):
        self.mark = mark

    def marks(self, cases):
        return [self.mark for _ in cases]


def test_a_judges_mark_joins_the_verifiers_part():
    def reward(judge):
        player = Player(Puppet(lambda *_: said("1")), CHAT, judge=judge)
        return player.play([tally(share=0.25)], 0)[0].reward

    assert (reward(Fixed([0.5])), reward(Fixed([0.0])), reward(None)) == (0.875, 0.75, 1)
    with pytest.raises(InfrastructureError, match="no verdict"):
        reward(Fixed(None))


def test_a_budget_is_a_quantile_of_well_formed_samples(tmp_path):
    assignment, good = tally(share=0.5), said("abc")
    engine = script(good, [7] * 500, [7, 7, *good])
    config, task = BudgetsConfig(problems=1, samples=3, quantile=0.5), assignment.task
    pool = measure_budgets(Player(engine, CHAT), task, [assignment.problem], config, 0)
    assert (pool[0].base, pool[0].length) == (len(good) + 1, 3)
    tasks = TasksConfig(general=task.config, agent=task.config, coding=task.config)
    write_budgets(tmp_path, {"agent": pool}, tasks)
    assert read_budgets(tmp_path, task) == pool


def test_a_problem_that_only_fails_takes_the_median_budget():
    problems = [tally(turns=n).problem for n in (1, 2, 9)] + [tally(mood="broken").problem]
    player, config = Player(Puppet(lambda *_: said("1")), CHAT), BudgetsConfig(problems=4)
    pool = measure_budgets(player, tally().task, problems, config, 0)
    assert [b.base / len(said("1")) for b in pool] == [1, 2, 9, 2]
    with pytest.raises(InfrastructureError, match="every episode of agent failed"):
        measure_budgets(player, tally().task, problems[3:], config, 0)


def read_back(folder, episodes):
    rows = (json.dumps(record) + "\n" for episode in episodes for record in records(episode))
    (folder / "kept.jsonl").write_text("".join(rows))
    return read_conversations(folder / "kept.jsonl")


def test_a_kept_episode_renders_to_the_tokens_that_were_sampled(tmp_path):
    assignment, _, _, turns = setting("agent", "ledger")
    (episode,) = Player(script(*turns), CHAT).episodes([assignment], 0)
    (read,) = read_back(tmp_path, [episode])
    rendered = CHAT.render(read.messages, tools=read.tools, effort=read.effort, prompt=False)
    assert rendered.tokens == episode.trajectory.tokens


def test_replies_that_a_new_context_repeats_are_not_trained_twice(tmp_path):
    episodes = Player(Puppet(), CHAT).episodes([tally(turns=2, forgets=True, picture=True)], 0)
    first, second = read_back(tmp_path, episodes)
    assert (first.untrained, second.untrained) == (set(), {0})
    assert first.messages[0].content[0].frames.shape == (1, 28, 28, 3)


def test_rejection_keeps_only_distinct_verified_episodes():
    engine = Puppet(lambda prompt, seed: said(str(seed % 3), "m" * (seed % 2)))
    problems = [tally(mood="broken on 2").problem, tally(mood="broken").problem]
    selection = Selection(samples=32, keep=5, min_reward=1, temperature=1)
    some, none = collect(Player(engine, CHAT), tally().task, problems, "low", selection, 0)
    replies = [episode.trajectory.segments[0].messages[-1] for episode in some.kept]
    assert sorted((r.text, r.thinking) for r in replies) == [("1", ""), ("1", "m")]
    assert some.accepted > 2 and some.masked > 0
    assert (none.kept, none.masked) == ([], 32)


def test_reward_functions_score_a_batch_of_episodes_finished_or_not(tmp_path, monkeypatch):
    batches = []

    def reward(prompts, completions, completion_ids):
        batches.append(completion_ids)
        return [None if p == "0" else -len(c) for p, c in zip(prompts, completions, strict=True)]

    monkeypatch.setattr("toy_envs.reward", reward, raising=False)
    (file := tmp_path / "prompts.csv").write_text("prompt\n0\n1\n2\n")
    written = said("think think think")
    for max_tokens in (len(written), len(written) - 1):
        config = DomainConfig(prompts=str(file), rewards=["toy_envs:reward"], max_tokens=max_tokens)
        task = Task("support", config)
        assignments = [Assignment(task, p, None) for p in every_problem(task.sources[0])]
        silent, *scored = Player(Puppet(lambda *_: written), CHAT).play(assignments, 0)
        assert silent.abstained and math.isnan(silent.reward)
        assert [(t.reward, t.rewards) for t in scored] == [(-17, {"reward": -17})] * 2
        assert scored[0].parsed == [max_tokens == len(written)]
        assert batches.pop() == [written[:max_tokens]] * 3
        assert not batches


@pytest.mark.parametrize(
    ("name", "counts", "thinking"),
    [("general", None, True), ("support", None, False), ("support", "thinking", True)],
)
def test_a_domain_says_what_counts_against_its_budget(name, counts, thinking):
    task = Task(name, DomainConfig(envs=[{"name": "toy_envs:Tally"}], budget_counts=counts))
    written = said("1", "m")
    assignment = Assignment(task, task.problem(0, {"turns": 1}), None)
    (played,) = Player(Puppet(lambda *_: written), CHAT).play([assignment], 0)
    assert played.spent == (CHAT.parse(written).thinking_tokens if thinking else len(written))
