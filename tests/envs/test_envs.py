import re
from random import Random

import pytest

from k3.config.tasks import DomainConfig, TasksConfig
from k3.data.corpus import SPLITS
from k3.envs import Step, Task, call, check, say
from k3.envs.arithmetic import Arithmetic
from k3.envs.ledger import Ledger
from k3.envs.play import STYLES, demonstration
from k3.envs.task import env_class
from k3.errors import UserError

BUILT_IN = ("arithmetic", "digits", "ledger", "linear-function")
EIGHTEEN = [3, "+", 7, "*", 2, "-", 2]
LEDGER = {"name": "Ada", "chain": EIGHTEEN}


def task(name, **options):
    return Task("general", DomainConfig(envs=[{"name": name, "options": options}]))


def play(env, problem, replies):
    env.start(problem)
    return [env.step(reply) for reply in replies][-1].reward


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_demonstration_is_right_and_styles_differ_in_length(name):
    for problem in task(name).distinct("train", 15):
        lengths = []
        for style in STYLES:
            env, _ = problem.start()
            replies = env.demonstrate(problem.content, style)
            assert play(env, problem.content, replies) == 1
            thinking = " ".join(reply.thinking for reply in replies)
            for left, right in re.findall(r"([\d(][\d+*()-]*)=(\d+)", thinking):
                assert eval(left) == int(right)
            lengths.append(len(thinking))
        assert lengths[0] < lengths[1] < lengths[2]
        assert play(env, problem.content, [say("")]) == 0


@pytest.mark.parametrize("name", BUILT_IN)
def test_splits_share_no_problem_whatever_the_seed(name):
    def seen(problems):
        return {env_class(name)().identity(p.content) for p in problems}

    train, dev, test = (seen(task(name).distinct(s, 200, seed)) for seed, s in enumerate(SPLITS))
    train |= seen(task(name).sample(500, Random(0)))
    assert len(dev) == len(test) == 200
    assert not (train & dev or train & test or dev & test)


def test_a_sum_held_out_in_one_environment_is_not_trained_on_in_the_other():
    trained, held = (
        {tuple(p.content["chain"]) for p in task(name, operations=2).distinct(split, 500)}
        for name, split in (("ledger", "train"), ("arithmetic", "test"))
    )
    assert len(trained) == 500
    assert len(held) > 100
    assert not trained & held


@pytest.mark.parametrize("operations", [2, 3, 7])
def test_python_agrees_with_the_verifier_on_what_the_prompt_asks(operations):
    for problem in task("arithmetic", operations=operations).distinct("dev", 60):
        env, (prompt,) = problem.start()
        assert env.step(say(str(eval(prompt.text.removeprefix("Compute "))))).reward == 1


@pytest.mark.parametrize("answer", ["17", "18 17", "16 or 18", "118"])
def test_a_wrong_or_hedged_sum_scores_nothing(answer):
    assert play(Arithmetic(), {"chain": EIGHTEEN}, [say(answer)]) == 0


@pytest.mark.parametrize(
    ("replies", "reward"),
    [
        ([call("pay", amount=10), call("pay", amount=8), say("Done")], 1),
        ([call("bill", name="Ada"), say("Paid 18.")], 0),
        ([call("pay", amount=18), call("pay", amount=18), say("Done")], 0),
        ([call("pay", amount=20), call("pay", amount=-2), say("Done")], 0),
        ([call("pay", amount="18"), call("steal"), say("Done")], 0),
        ([call("pay", amount=18), *[call("bill", name="Ada")] * 3], 0),
    ],
)
def test_the_ledger_is_judged_by_its_final_state(replies, reward):
    assert play(Ledger(), LEDGER, replies) == reward


def test_a_restored_episode_goes_on_from_its_snapshot():
    env, other = Ledger(), Ledger()
    env.start(LEDGER)
    env.step(call("pay", amount=10))
    snapshot = env.snapshot()
    env.step(call("pay", amount=99))
    other.restore(snapshot)
    other.step(call("pay", amount=8))
    assert other.step(say("Done")).reward == 1


def test_a_wrong_demonstration_is_refused(monkeypatch):
    monkeypatch.setattr(Arithmetic, "step", lambda *_: Step(reward=0))
    with pytest.raises(UserError, match=r"arithmetic gives its own .* a reward of 0"):
        demonstration(task("arithmetic").distinct("train", 1)[0], Random(0))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"name": "arithmetik"}, "did you mean 'arithmetic'"),
        ({"name": "arithmetic", "options": {"term": 3}}, r"options\.term: Unexpected"),
        (
            {"name": "arithmetic", "options": {"operations": "3"}},
            r"options\.operations: .* valid integer",
        ),
        ({"name": "arithmetic", "options": {"operations": 1}}, "from 2 to 12"),
        ({"name": "linear-function", "options": {"a": 1}}, "takes no arguments"),
        ({"name": "no_such_module:Env"}, "No module named"),
        ({"name": "json:JSONDecoder"}, "not a subclass"),
        ({"name": "digits"}, "model.vision is null"),
    ],
)
def test_a_bad_environment_is_refused_with_its_place(env, message):
    fine = {"envs": [{"name": "k3.envs.ledger:Ledger"}]}
    with pytest.raises(UserError, match=rf"tasks\.coding\.envs\.0.*{message}"):
        check(TasksConfig(general=fine, agent=fine, coding={"envs": [env]}), vision=False)


def test_an_environment_with_an_empty_split_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(Arithmetic, "generate", lambda *_: {"chain": EIGHTEEN})
    domain = {"envs": [{"name": "arithmetic"}]}
    with pytest.raises(UserError, match=r"tasks\.general\.envs\.0: .* no problem in the"):
        check(TasksConfig(general=domain, agent=domain, coding=domain), vision=False)


@pytest.mark.parametrize("step", [{"reward": 2}, {"reward": 1, "messages": (say("more"),)}])
def test_a_reward_that_would_be_misread_is_refused(step):
    with pytest.raises(UserError, match="reward"):
        Step(**step)
