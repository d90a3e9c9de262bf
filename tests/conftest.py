import os
from collections import Counter
from pathlib import Path

import pytest

import k3.local  # noqa: F401
from tests.published import ARCHITECTURES, write

CHECKOUT = Path(__file__).resolve().parents[1]

# Threads that spin while they wait for each other would take the cores from the other workers.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# Triton reads this as it is imported.
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """The longest files start first, so that no worker ends alone with one."""
    longest = ("test_servers.py", "test_vllm_on_cpu.py", "test_lifecycle.py", "test_whole_run.py")
    sizes = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name not in longest, -sizes[item.path]))


@pytest.fixture(scope="session")
def shared() -> Path:
    """Reference data that is too large or not ours to commit, beside the checkout."""
    folder = CHECKOUT.parent / "shared"
    if not folder.is_dir():
        pytest.skip(f"no reference data at {folder}")
    return folder


@pytest.fixture(scope="session")
def checkout() -> Path:
    return CHECKOUT


@pytest.fixture(autouse=True)
def home(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> Path:
    """No test sees the developer's own store or site."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("K3_HOME", str(folder))
    monkeypatch.delenv("K3_SITE", raising=False)
    return folder


@pytest.fixture(scope="session")
def mlflow_uri(tmp_path_factory: pytest.TempPathFactory) -> str:
    """One database for the tests that need any, since MLflow takes seconds to create one."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow') / 'mlflow.db'}"


@pytest.fixture(params=["c++", "torch"])
def kernels(request, monkeypatch):
    """Runs a test on both implementations of every operation."""
    from k3.kernels import dispatch

    monkeypatch.setenv("K3_KERNELS", "auto" if request.param == "c++" else request.param)
    monkeypatch.setattr(dispatch, "_chosen", {})
    if dispatch.describe("cpu") != request.param:
        pytest.skip("the C++ kernels cannot be built here")
    return request.param


@pytest.fixture
def tiny():
    """Builds a small K3 with every part, whose mixes and biases are not at their neutral start."""
    import torch

    from k3.config.model import ModelConfig
    from k3.model import K3
    from k3.model.initialize import initialize

    def build(seed=0, **changes):
        shape = {
            "vocab_size": 320,
            "width": 32,
            "layers": 4,
            "block_size": 2,
            "dense_hidden": 48,
            "kda": {"heads": 2, "head_dim": 16},
            "mla": dict(heads=2, q_rank=12, kv_rank=16, key_dim=8, shared_key_dim=4, value_dim=12),  # noqa: C408
            "moe": {"experts": 6, "chosen": 2, "shared": 1, "hidden": 32, "latent": 32},
        }
        model = K3(ModelConfig(**shape | changes))
        initialize(model, seed)
        generator = torch.Generator().manual_seed(seed)
        for name, tensor in model.state_dict().items():
            if "res_proj" in name or "correction_bias" in name:
                tensor.normal_(0, 0.1, generator=generator)
        return model

    return build


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """`published(architecture, template=…, seed=…, **config)` is a folder. Copy it to edit it."""
    folders = {}

    def folder(architecture="llama", **options):
        key = repr((architecture, options))
        if key not in folders:
            folders[key] = write(tmp_path_factory.mktemp(architecture), architecture, **options)
        return folders[key]

    return folder


@pytest.fixture(params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each forward pass of the target."""
    from k3.infer.target import Target

    sizes, feed = [], Target.feed

    def counting(self, rows, batch, **options):
        sizes.append(len(batch.tokens))
        return feed(self, rows, batch, **options)

    monkeypatch.setattr(Target, "feed", counting)
    return sizes
