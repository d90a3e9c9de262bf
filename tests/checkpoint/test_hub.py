"""`huggingface_hub` itself, against a Hub that answers in this process."""

import hashlib
import subprocess
import sys

import httpx2
import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory

import k3
from k3.checkpoint import hub
from k3.errors import UserError

COMMIT = "c0ffee" * 6 + "c0de"


class FakeHub:
    def __init__(self, files):
        self.files, self.fetched, self.token, self.reachable = files, set(), None, True

    def __call__(self, request):
        if not self.reachable:
            raise httpx2.ConnectError("no route")
        path = request.url.path
        if "/acme/tiny" not in path:
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if "/revision/" in path and not path.endswith(("main", COMMIT)):
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": self.digest(name)}
                for name, data in self.files.items()
            ]
            return httpx2.Response(200, json=listing)
        if path.startswith("/api/"):
            return httpx2.Response(200, json={"id": "acme/tiny", "sha": COMMIT})
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return httpx2.Response(401, headers={"X-Error-Code": "GatedRepo"})
        name = path.partition(f"/{COMMIT}/")[2]
        self.fetched.add(name)
        headers = {"X-Repo-Commit": COMMIT, "ETag": self.digest(name)}
        return httpx2.Response(200, headers=headers, content=self.files[name])

    def digest(self, name):
        return hashlib.sha1(self.files[name]).hexdigest()


@pytest.fixture
def server(published, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in published().iterdir()}
    files |= {"pytorch_model.bin": b"a", "modeling.py": b"b", "onnx/config.json": b"c"}
    server = FakeHub(files)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "stranger")
    huggingface_hub.set_client_factory(
        lambda: httpx2.Client(transport=httpx2.MockTransport(server))
    )
    yield server
    huggingface_hub.set_client_factory(default_client_factory)


def test_a_name_is_pinned_and_loads_again_without_the_hub(server, published):
    assert str(hub.pin("acme/tiny")) == f"acme/tiny@{COMMIT}"
    tokens = torch.tensor([[5, 6, 7]])
    wanted = k3.load(published()).logits(tokens)
    assert torch.equal(k3.load("acme/tiny").logits(tokens), wanted)
    assert server.fetched == {path.name for path in published().iterdir()}
    server.reachable = False
    assert torch.equal(k3.load("acme/tiny").logits(tokens), wanted)


def test_a_check_before_training_fetches_no_weights(server):
    assert hub.is_published(hub.locate("acme/tiny", weights=False))
    assert "model.safetensors" not in server.fetched


def test_a_gated_model_takes_the_users_token(server, monkeypatch):
    server.token = "member"
    with pytest.raises(UserError, match=r"acme/tiny: is gated.*HF_TOKEN"):
        hub.locate("acme/tiny")
    monkeypatch.setenv("HF_TOKEN", "member")
    assert (hub.locate("acme/tiny") / "model.safetensors").is_file()


def test_what_cannot_be_fetched_is_explained(server):
    with pytest.raises(UserError, match="acme/other: is no folder and no model on the Hub"):
        hub.locate("acme/other")
    with pytest.raises(UserError, match="not this revision"):
        hub.locate("acme/tiny@v9")
    del server.files["model.safetensors"]
    with pytest.raises(UserError, match="pickles are never read"):
        hub.locate("acme/tiny")
    assert "pytorch_model.bin" not in server.fetched
    server.reachable = False
    with pytest.raises(UserError, match="cannot be reached"):
        hub.locate("acme/never-seen")


def test_a_folder_wins_over_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert hub.is_name("acme/tiny") and not hub.is_name("./tiny") and not hub.is_name("a/b/c")
    (tmp_path / "acme/tiny").mkdir(parents=True)
    assert not hub.is_name("acme/tiny")


def test_the_module_imports_no_torch():
    program = "import sys, k3.checkpoint.hub; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
