import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

LINKED = ("configs", "kernels", "tasks", "workflows")


def test_a_package_imports_only_from_those_below_it(checkout, tmp_path):
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    command += [checkout / "pyproject.toml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_wheel_is_one_package_that_holds_every_source_file(checkout, tmp_path):
    for name in ("k3", *LINKED):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(checkout / name, tmp_path / name, symlinks=True, ignore=ignore)
    shutil.copy(checkout / "pyproject.toml", tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)

    [wheel] = (tmp_path / "dist").iterdir()
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = {
        p.relative_to(tmp_path) for name in ("k3", *LINKED) for p in (tmp_path / name).rglob("*.*")
    }
    assert packed == {str(file if file.parts[0] == "k3" else "k3" / file) for file in files}
    assert {"k3/configs/recipes/smoke.yaml", "k3/kernels/simd.h", "k3/py.typed"} <= packed
