import sys

from k3.records.source import closure

PLUG_IN = {
    "lab/__init__.py": "raise SystemExit('imported')",
    "lab/env.py": "import json, neighbour\nfrom . import near\ndef f(): import lab.deep.far",
    "lab/near.py": "from k3.errors import UserError\nimport k3.config.recipe\nSCRIPT = 'child.py'",
    "lab/child.py": "NAME = 'k3.seeds:derive'",
    "lab/deep/far.py": "import lab.env",
    "lab/deep/cpu.cpp": "",
    "lab/deep/notes.txt": "",
    "lab/unused.py": "",
    "neighbour.py": "",
}


def test_the_closure_is_all_that_a_module_can_reach_and_imports_nothing(tmp_path, monkeypatch):
    for name, text in PLUG_IN.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    reached = PLUG_IN.keys() - {"lab/unused.py", "lab/deep/notes.txt"}
    assert closure(["lab.env"]).keys() == reached | {"k3/errors.py", "k3/seeds.py"}
    assert "lab" not in sys.modules


def test_a_stage_depends_on_the_code_that_it_computes_with_and_on_no_other():
    pretrain, data = closure(["k3.pipeline.stages.pretrain"]), closure(["k3.pipeline.stages.data"])
    assert {"k3/train/muon.py", "k3/kernels/kda/cpu.cpp", "k3/kernels/simd.h"} <= pretrain.keys()
    assert not [name for name in pretrain if name.startswith(("k3/rl/", "k3/config/", "k3/cli/"))]
    assert "k3/train/muon.py" not in data
