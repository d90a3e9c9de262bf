"""What can be held against the images without building them. images/lock.sh resolves their pins."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from k3.config.compute import VERSION
from k3.lineage import sources

NAMES = ("data", "training", "serving")
EXPORTERS = {"compressed_tensors", "llama_cpp", "peft"}
"""`k3 export` imports these, and no stage does."""


def pins(checkout, name):
    lines = (checkout / f"images/{name}.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


@pytest.mark.parametrize("name", NAMES)
def test_an_image_s_pins_meet_the_project_s_requirements(checkout, name):
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    script = (checkout / "images/lock.sh").read_text()
    lines = re.findall(f"^lock {name} .*|^ +--extra .*", script, re.MULTILINE)
    extras = re.findall(r"--extra (\w+)", " ".join(lines))
    wanted = project["dependencies"] + [
        text for extra in extras for text in project["optional-dependencies"][extra]
    ]
    pinned = pins(checkout, name)
    unmet = [
        requirement.name
        for requirement in map(Requirement, wanted)
        if not (version := pinned.get(canonicalize_name(requirement.name)))
        or version not in requirement.specifier
    ]
    assert not unmet, "run images/lock.sh"


@pytest.fixture(scope="module")
def imported(checkout):
    """The distributions behind every import that a task can reach, the late ones too."""
    files = [f for top in ("k3", "kernels", "tasks") for f in (checkout / top).rglob("*.py")]
    modules = set()
    for file in (file for file in files if not file.is_relative_to(checkout / "k3/cli")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    tops = {module.partition(".")[0] for module in modules} - {"k3", *sys.stdlib_module_names}
    # fsspec and MLflow import these for S3.
    tops, installed = tops - EXPORTERS | {"s3fs", "boto3"}, packages_distributions()
    return {top: {*map(canonicalize_name, installed.get(top, [top]))} for top in tops}


@pytest.mark.parametrize(
    ("name", "unused"),
    [("data", {"triton", "fla", "vllm"}), ("training", {"vllm"}), ("serving", set())],
)
def test_an_image_holds_all_that_its_stages_import(checkout, imported, name, unused):
    pinned = pins(checkout, name).keys()
    assert {module for module, names in imported.items() if not names & pinned} == unused


def test_only_the_gpu_images_hold_cuda_and_only_serving_the_checked_vllm(checkout):
    pinned = [pins(checkout, name) for name in NAMES]
    assert [any(p.startswith("nvidia") for p in each) for each in pinned] == [False, True, True]
    assert [each.get("vllm") for each in pinned] == [None, None, VERSION]


def test_each_image_installs_its_pins_on_a_pinned_base_and_drops_root(checkout):
    parts = re.split(
        r"^FROM (\S+) AS (\w+)$", (checkout / "images/Dockerfile").read_text(), flags=re.M
    )
    bases, names, bodies = parts[1::3], parts[2::3], parts[3::3]
    assert all(base in names or re.search(r":\d+\.\d+\.\d+-", base) for base in bases)
    for name in NAMES:
        body = bodies[names.index(name)]
        assert f"source=images/{name}.txt" in body and body.split()[-2:] == ["USER", "1000"]
        assert "ARG K3_COMMIT\nENV K3_COMMIT=$K3_COMMIT" in body


def test_without_a_checkout_lineage_takes_the_commit_from_the_image(monkeypatch):
    monkeypatch.setattr(sources, "_checkout", lambda: None)
    monkeypatch.setenv("K3_COMMIT", "c0ffee")
    assert sources.environment.__wrapped__().commit == "c0ffee"


def test_the_checkout_s_pins_meet_the_project_s_requirements(checkout):
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].values()
    wanted = map(Requirement, project["dependencies"] + [text for each in extras for text in each])
    lines = (checkout / "constraints.txt").read_text().splitlines()
    pinned = [line.partition(" ;")[0].split("==") for line in lines if not line.startswith("#")]
    for requirement in wanted:
        versions = [v for name, v in pinned if name == canonicalize_name(requirement.name)]
        assert versions or requirement.name == "k3", f"run images/lock.sh for {requirement}"
        assert all(v in requirement.specifier for v in versions), f"run images/lock.sh: {versions}"
