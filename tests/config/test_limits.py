"""Recipes that are too large, too deep or mangled end in one message, and at once."""

import resource
import subprocess
import sys
from random import Random

import pytest

from k3.config import load_recipe
from k3.config.load import BUILT_IN
from k3.errors import UserError
from k3.pipeline.graph import workloads

LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60)
)
ALIASED_DEPTH = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 999))
PAST_A_LIMIT = {
    LAUGHS: "over the limit of 100,000 values",
    MERGES: "over the limit of 100,000 values",
    ALIASED_DEPTH: "nested over the limit of 64 levels",
    "seed: " + "[" * 200_000: "nested over the limit of 64 levels",
    "# " + "x" * 2**20: "over the limit of 1 MiB",
    "extends: smoke\nmodel: {layers: 1e12}": "`model.layers` should be less than or equal to",
    "extends: smoke\nseed: " + "9" * 5000: "`seed` should be a whole number",
}
REFUSE_EACH = """
import sys
from k3.config import load_recipe
from k3.errors import UserError
for path in sys.argv[1:]:
    try:
        load_recipe(path)
    except UserError as error:
        print(error)
"""


def test_a_recipe_past_a_limit_is_refused_in_little_time_and_memory(tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    paths = [tmp_path / f"{number}.yaml" for number in range(len(PAST_A_LIMIT))]
    for path, text in zip(paths, PAST_A_LIMIT, strict=True):
        path.write_text(text)
    command = [sys.executable, "-c", REFUSE_EACH, *paths]
    lines = subprocess.check_output(command, preexec_fn=cap, text=True).splitlines()
    for path, cause, line in zip(paths, PAST_A_LIMIT.values(), lines, strict=True):
        assert line.startswith(str(path)) and cause in line and len(line) < 400


def test_a_key_of_set_may_not_be_nested_past_the_limit():
    with pytest.raises(UserError, match="nested over the limit of 64 levels"):
        load_recipe("smoke", [".".join(["rl"] * 2000) + "=1"])


def test_a_long_chain_of_extends_is_refused(tmp_path):
    for number in range(70):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    with pytest.raises(UserError, match="over the limit of 64 files"):
        load_recipe(tmp_path / "0.yaml")


SHORT = """base: owner/model
tasks:
  support: {prompts: prompts.jsonl, rewards: ["my_rewards:polite"], max_tokens: 48}
  sums: {envs: [{name: arithmetic, options: {a_file: x}}]}
sft: {steps: 3, conversations: {sums: 2}, files: [{path: chats.jsonl}], lora: {rank: 2}}
dpo: {pairs: pairs.json, steps: 100}
judge: {reward_model: {pairs: pairs.json}}
rl: {steps: 40, sums: {max: {budget: 2}, low: {budget: 1}}}
distill: {problems: {low: 1, max: 2}}
draft: true
evaluate: {controls: {average: true, more_sft: {sums: 3}}}
"""
VALUES = (
    *("null", "true", "false", "0", "-1", "1", "1.5", "1e400", ".nan", "x", "''", "[]", "{}"),
    *("[null]", "[[1]]", "{a: null}", "{max: 3}", "{0: 1}", "a:b", "__main__:f", "~nobody/x"),
    *("/", '"\\e"', "²", "٣", "*a", "!!set {a}", "!!binary AA==", "x" * 300, "s3://", "2001-01-01"),
)


def keys(value, path=()):
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    for key, part in parts:
        yield ".".join(map(str, (*path, key)))
        if isinstance(part, dict | list):
            yield from keys(part, (*path, key))


def mangled(text, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text))
        piece = rng.choice((*VALUES, *":{}[],\n \t#&*!|>'\"%?-<", "", "<<: ", "&a ", "\n---\n"))
        text = text[:start] + piece + text[start + rng.choice((0, 1, 5, 30)) :]
    return text + "\n"


def fuzz(text, seeds):
    """How many of the mangled recipes loaded. Any error but a `UserError` is raised."""
    known = list(keys(load_recipe(text, files_must_exist=False).model_dump(mode="json")))
    loaded = 0
    for rng in map(Random, seeds):
        sets = [f"{rng.choice(known)}={rng.choice(VALUES)}" for _ in range(rng.randint(0, 2))]
        try:
            own = text if sets else mangled(text, rng)
            workloads(load_recipe(own, sets, files_must_exist=False))
            loaded += 1
        except UserError as error:
            assert str(error)
    return loaded


@pytest.mark.parametrize("text", [SHORT, (BUILT_IN / "recipes/nano.yaml").read_text()], ids=len)
def test_a_mangled_recipe_loads_or_is_a_user_s_error(text):
    assert 0 < fuzz(text, range(60)) < 60
