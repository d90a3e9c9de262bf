"""Episodes, with a scripted model in place of a trained one."""

from random import Random

import numpy as np
import pytest

from k3.chat import ChatFormat, train_tokenizer
from k3.config.rl import BudgetsConfig
from k3.config.tasks import DomainConfig
from k3.envs import Task
from k3.envs.demonstrations import demonstrate
from k3.infer import Completion
from k3.rl.budgets import measure_budgets, read_budgets, write_budgets
from k3.rl.rollout import Assignment, Player

CHAT = ChatFormat(train_tokenizer(["message think response"], 520), "short")


class Script:
    """Answers with the given turns, one for each request, cut to what the request allows."""

    batch_size = 8

    def __init__(self, turns):
        self.turns, self.allowances = iter(turns), []

    def generate(self, requests, sampling):
        self.allowances += [request.max_tokens for request in requests]
        cut = [next(self.turns)[: request.max_tokens] for request in requests]
        return [Completion(t, np.full(len(t), -0.5, np.float32), "stop", 3, None, 1) for t in cut]


def setting(domain, env, max_tokens=900, seed=0):
    task = Task(domain, DomainConfig(envs=[{"name": env}], max_tokens=max_tokens))
    (problem,) = task.distinct("train", 1)
    shown = demonstrate(problem, Random(seed))
    rendered = CHAT.render(shown.messages, tools=shown.tools, effort=shown.effort, prompt=False)
    edges = np.flatnonzero(np.diff(rendered.mask)) + 1
    turns = [part.tolist() for part in np.split(rendered.tokens, edges)[1::2]]
    return Assignment(task, problem, shown.effort), shown, rendered, turns


def test_an_agents_episode_is_token_for_token_what_sft_trains_on():
    assignment, _, rendered, turns = setting("agent", "ledger")
    script = Script(turns)
    (t,) = Player(script, CHAT).play([assignment], 0)
    assert (t.tokens, t.sampled) == (rendered.tokens, rendered.mask)
    assert (t.reward, t.parsed, t.spent) == (1, [True] * 3, sum(rendered.mask))
    assert t.versions == [3 * sampled for sampled in rendered.mask]
    assert script.allowances == [900, 900 - len(turns[0]), 900 - len(turns[0]) - len(turns[1])]


def test_only_thinking_counts_in_the_general_domain():
    assignment, shown, _, turns = setting("general", "arithmetic")
    (t,) = Player(Script(turns), CHAT).play([assignment], 0)
    assert t.spent == len(CHAT.tokenizer.encode(shown.messages[-1].thinking))


@pytest.mark.parametrize("spare", [0, 5])
def test_an_episode_that_runs_out_of_tokens_fails(spare):
    first = len(setting("agent", "ledger")[3][0])
    assignment, _, _, turns = setting("agent", "ledger", first + spare)
    (t,) = Player(Script(turns), CHAT).play([assignment], 0)
    assert (t.reward, t.spent, t.sampled[-1]) == (0, first + spare, True)


def test_a_budget_is_a_quantile_of_well_formed_samples(tmp_path):
    assignment, _, _, (good,) = setting("coding", "linear-function")
    script = Script([good, [7] * 500, [7, 7, *good]])
    config = BudgetsConfig(problems=1, samples=3, quantile=0.5)
    pool = measure_budgets(Player(script, CHAT), assignment.task, [assignment.problem], config, 0)
    assert pool[0].base == len(good) + 1
    write_budgets(tmp_path, {"coding": pool})
    assert read_budgets(tmp_path, "coding") == pool
