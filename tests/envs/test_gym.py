import json
import re
from random import Random

import pytest

from k3.config.tasks import EnvConfig
from k3.envs import say
from k3.envs.proof import prove
from k3.envs.task import build, label
from k3.envs.trial import check_entry
from k3.errors import UserError

gym = pytest.importorskip("reasoning_gym")


def source(dataset, **options):
    return EnvConfig(name="reasoning-gym", options={"dataset": dataset, **options})


def answer(text):
    return [say(f"So it is <answer>{text}</answer>.")]


@pytest.mark.parametrize("dataset", ["leg_counting", "rearc", "countdown"])
def test_a_generators_verifier_is_proved(dataset):
    assert [verdict for verdict in prove([source(dataset)]) if not verdict.ok] == []
    assert label(source(dataset)) == dataset


def test_problems_are_the_librarys_own_with_its_settings(problems):
    config = {"min_terms": 5, "max_terms": 5, "size": 20}
    ours = problems("reasoning-gym", 20, None, options={"dataset": "chain_sum", "config": config})
    theirs = gym.create_dataset("chain_sum", seed=0, **config)
    assert {p.content["question"] for p in ours} == {entry["question"] for entry in theirs}
    assert json.loads(json.dumps(ours[0].content)) == ours[0].content


def test_a_list_of_guesses_earns_nothing_unless_partial_credit_is_asked_for(problems, outcome):
    rewards = []
    for partial in (False, True):
        options = {"dataset": "leg_counting", "partial_credit": partial}
        (problem,) = problems("reasoning-gym", options=options)
        rewards.append(outcome(problem, answer(f"{problem.content['answer']} or 7")).reward)
    assert rewards[0] == 0 < rewards[1] < 1


def test_a_scorer_that_evaluates_replies_gets_only_formulas(problems, outcome, tmp_path):
    (problem,) = problems("reasoning-gym", options={"dataset": "countdown"})
    assert outcome(problem, answer(f"({problem.content['answer']})")).reward == 1
    assert outcome(problem, answer(f"open({str(tmp_path / 'a')!r}, 'w')")).reward == 0
    assert not (tmp_path / "a").exists()


def test_a_problem_whose_answer_the_scorer_refuses_is_set_aside():
    env = build(source("countdown"))
    problem = env.generate(Random(0))
    assert env.is_solvable(problem)
    assert not env.is_solvable(problem | {"answer": "1 + 1"})


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (source("leg_count"), "did you mean 'leg_counting'"),
        (source("chain_sum", config={"terms": 3}), "config: .*'terms'"),
        (source("chain_sum", config={"min_terms": 0}), "config: min_terms"),
        (source("game_of_life_halting"), "full marks to the answer 'nonsense'"),
        (EnvConfig(name="reasoning-gym"), re.escape("options.dataset")),
    ],
)
def test_a_mistaken_entry_is_refused_by_name(entry, message):
    with pytest.raises(UserError, match=f"here.*{message}"):
        check_entry(entry, "here")
