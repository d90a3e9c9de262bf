import re

import pytest

from k3.config import load_recipe, load_site
from k3.config.load import BUILT_IN
from k3.errors import UserError


@pytest.fixture
def write(tmp_path):
    def write(text, name="mine.yaml", base="extends: smoke\n"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(base + text)
        return path

    return write


@pytest.mark.parametrize("path", sorted(BUILT_IN.glob("[rs]*/*.yaml")), ids=lambda path: path.stem)
def test_built_in_files_load_by_name_and_by_path(path):
    load = load_recipe if path.parent.name == "recipes" else load_site
    assert load(path.stem) == load(path)


def test_extends_merges_mappings_and_replaces_lists(write):
    write("sft: {steps: 7}\ntasks: {agent: {envs: [{name: a}, {name: b}]}}", "base/first.yaml")
    text = "sft: {optimizer: {lr: 0.5}}\ntasks: {agent: {envs: [{name: c}]}}"
    recipe = load_recipe(write(text, base="extends: base/first.yaml\n"))
    assert (recipe.sft.steps, recipe.sft.optimizer.lr) == (7, 0.5)
    assert [env.name for env in recipe.tasks.agent.envs] == ["c"]
    assert recipe.model == load_recipe("smoke").model


def test_set_reaches_list_items_and_sections_that_the_file_leaves_out():
    sets = ["pretrain.phases.1.steps=11", "pretrain.phases[2].steps=12", "rl.lora.rank=4"]
    recipe = load_recipe("smoke", [*sets, "seed=1", "seed=2"])
    assert [phase.steps for phase in recipe.pretrain.phases[1:3]] == [11, 12]
    assert (recipe.rl.lora.rank, recipe.seed) == (4, 2)


def test_set_changes_one_use_of_an_anchor_only(write):
    path = write("sft: {optimizer: &o {lr: 0.5}}\ndraft: {optimizer: {<<: *o, clip: 2}}")
    recipe = load_recipe(path, ["sft.optimizer.lr=0.25"])
    assert (recipe.sft.optimizer.lr, recipe.draft.optimizer.lr) == (0.25, 0.5)


def test_numbers_are_read_as_people_write_them(write):
    recipe = load_recipe(write("seed: 010\nsft: {steps: 2e3, optimizer: {lr: 3e-4, clip: 1_000}}"))
    assert (recipe.seed, recipe.sft.steps) == (10, 2000)
    assert (recipe.sft.optimizer.lr, recipe.sft.optimizer.clip) == (3e-4, 1000.0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_files_saved_on_windows_are_read(tmp_path, encoding):
    path = tmp_path / "mine.yaml"
    path.write_bytes("extends: smoke\r\n# café\r\nseed: 5\r\n".encode(encoding))
    assert load_recipe(path).seed == 5


def test_a_recipe_can_be_given_as_its_content():
    recipe = load_recipe("smoke", ["sft.optimizer.lr=1e-7"])
    assert load_recipe(recipe.model_dump_json()) == recipe
    assert load_recipe("extends: smoke\nseed: 3").seed == 3


def test_text_is_relative_to_the_file_or_the_shell_that_names_it(write, tmp_path, monkeypatch):
    inner, outer = write("x", "base/corpus.txt"), write("x", "shell/corpus.txt")
    write("data: {text: corpus.txt}", "base/first.yaml")
    path = write("", base="extends: base/first.yaml\n")
    monkeypatch.chdir(outer.parent)
    assert load_recipe(path).data.text == str(inner)
    assert load_recipe(path, ["data.text=corpus.txt"]).data.text == str(outer)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sft:\n  stepz: 3", ":3: unknown key `sft.stepz`; did you mean `steps`?"),
        ("rl:\n  lora:\n    rnak: 3", ":4: unknown key `rl.lora.rnak`; did you mean `rank`?"),
        ("tasks: {agent: {envs: [{nmae: a}]}}", "`tasks.agent.envs.0.nmae`; did you mean `name`?"),
        ("sft:\n  conversations: {maths: 1}", ":3: unknown key `sft.conversations.maths`; choose"),
        ("seed: 1\nsft: {}\nseed: 2", ":4: duplicate key `seed`, first on line 2"),
        ("seed: true", ":2: `seed` should be a whole number, not true"),
        ("seed: '1'", ':2: `seed` should be a whole number, not the text "1"'),
        ("seed: 1.5", ":2: `seed` should be a whole number, not 1.5"),
        ("seed: 1:30", ':2: `seed` should be a whole number, not the text "1:30"'),
        ("sft: {qat: 1}", ":2: `sft.qat` should be true or false, not 1"),
        ("sft: {optimizer: {lr: 1e999}}", ":2: `sft.optimizer.lr` should be a finite number"),
        ("sft: {steps: 0}", ":2: `sft.steps` should be greater than 0, not 0"),
        ("sft: 3", ":2: `sft` should be a mapping, not 3"),
        ("data:", ":2: `data` should be a mapping, not null"),
        ("chat: {bodies: long}", ":2: `chat.bodies` should be 'official' or 'short', not"),
        (
            "pretrain:\n  phases: [{context: 8, steps: 1}]",
            ":3: `pretrain.phases` must be a list of 4",
        ),
        ("tasks: {agent: {envs: []}}", ":2: in `tasks.agent`, give envs, or prompts with rewards"),
        ("tasks: {agent: {envs: [{weight: 1}]}}", ":2: `tasks.agent.envs.0.name` is missing"),
        ("model:\n  moe:\n    chosen: 999", ":4: in `model.moe`, chosen (999) must be less than"),
        ("model:\n  moe:\n    hidden: 33", ":4: model.moe.hidden (33) must be a multiple of 32"),
        ("data:\n  text: nowhere", ":3: `data.text`: there is no file or folder"),
        ("sft:\n\tsteps: 1", ":3: not valid YAML: found a tab"),
        ("seed:\xa01\nname: x", "line 2 has a no-break space"),
        ("seed: [1", ":2: not valid YAML"),
        (
            "seed: !!python/name:os.getcwd ''",
            ":2: the tag !!python/name:os.getcwd is not supported",
        ),
        ("sft: &a {optimizer: *a}", ":2: this alias contains itself"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_cause(write, text, message):
    path = write(text)
    with pytest.raises(UserError, match=f"^{re.escape(str(path))}.*{re.escape(message)}"):
        load_recipe(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: smoek", ":1: `smoek` is no file and no built-in recipe; did you mean `smoke`?"),
        ("extends: gone.yaml", ":1: there is no file"),
        ("extend: smoke", ":1: unknown key `extend`; did you mean `extends`?"),
        ("extends: [smoke]", ":1: `extends` should be the name or path of one recipe"),
        (
            "extends: other.yaml",
            "other.yaml:1: `extends` makes a cycle: mine.yaml -> other.yaml ->",
        ),
        ("", ":1: a recipe must be a mapping"),
    ],
)
def test_a_broken_chain_of_files_is_explained(write, text, message):
    write("extends: mine.yaml", "other.yaml", base="")
    with pytest.raises(UserError, match=re.escape(message)):
        load_recipe(write(text, base=""))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("sft.stepz=1", "did you mean `steps`?"),
        ("sft.steps", "expected KEY=VALUE"),
        ("sft.steps=many", "should be a whole number"),
        ("sft.steps.more=1", "no `more` in `sft.steps`"),
        ("pretrain.phases.4.steps=1", "has items 0 to 3"),
        ("model.moe.chosen=999", "must be less than experts"),
    ],
)
def test_a_mistake_in_set_is_blamed_on_the_option(assignment, message):
    with pytest.raises(UserError, match=f"^--set {assignment}: .*{re.escape(message)}"):
        load_recipe("smoke", [assignment])


def test_the_site_comes_from_the_environment_and_its_store_lies_beside_it(write, monkeypatch, home):
    assert load_site().store_url == str(home / "store")
    path = write("store: artifacts", base="extends: gpu\n")
    monkeypatch.setenv("K3_SITE", str(path))
    assert load_site().store_url == str(path.parent / "artifacts")
    assert (load_site().compute.device, load_site("local").compute.device) == ("cuda", "cpu")
