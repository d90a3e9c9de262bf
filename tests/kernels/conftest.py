import pytest
import torch

from k3.kernels import dispatch


@pytest.fixture(params=["c++", "torch", "triton"])
def implementation(request, monkeypatch):
    """Triton's kernels run on a GPU where there is one, and else under its interpreter."""
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("K3_KERNELS", "auto" if request.param == "c++" else request.param)
    monkeypatch.setattr(dispatch, "_chosen", {})
    if request.param == "c++" and dispatch.describe("cpu") != "c++":
        pytest.skip("the C++ kernels cannot be built here")
    return request.param


@pytest.fixture
def device(implementation):
    return "cuda" if implementation == "triton" and torch.cuda.is_available() else "cpu"


@pytest.fixture
def low_precision(implementation, device):
    """Triton's interpreter multiplies bf16 wrongly."""
    return torch.float32 if (implementation, device) == ("triton", "cpu") else torch.bfloat16


@pytest.fixture
def agree(device):
    """Asserts that two functions give the same outputs, and the same gradients of all inputs."""

    def check(ours, reference, *inputs, tolerance=2e-5):
        results = []
        for function, place in ((ours, device), (reference, "cpu")):
            leaves = [x.clone().requires_grad_() for x in inputs]
            outputs = function(*(x.to(place) for x in leaves))
            outputs = [y.cpu() for y in (outputs if isinstance(outputs, tuple) else (outputs,))]
            generator = torch.Generator().manual_seed(1)
            sum((y * torch.randn(y.shape, generator=generator)).sum() for y in outputs).backward()
            results.append([*(y.detach() for y in outputs), *(x.grad for x in leaves)])
        for index, (got, expected) in enumerate(zip(*results, strict=True)):
            assert got.shape == expected.shape
            error, size = float((got - expected).norm()), float(expected.norm())
            assert error <= tolerance * size, f"result {index} is off by {error:.2g} in {size:.2g}"

    torch.manual_seed(0)
    return check
