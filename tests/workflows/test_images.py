"""What can be held against the images without building them. images/lock.sh resolves their pins."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from k3.config.compute import VERSION

NAMES = ("data", "training", "serving")


def pins(checkout, name):
    lines = (checkout / f"images/{name}.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


@pytest.mark.parametrize("name", NAMES)
def test_an_image_s_pins_meet_the_project_s_requirements(checkout, name):
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    [line] = re.findall(f"^lock {name} .*", (checkout / "images/lock.sh").read_text(), re.MULTILINE)
    extras = ["cluster", *re.findall(r"--extra (\w+)", line)]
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
    assert unmet == ["torch"] * (name == "serving"), "run images/lock.sh"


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
