import pytest
import torch


@pytest.fixture
def agree():
    """Asserts that two functions give the same outputs, and the same gradients of all inputs."""

    def check(ours, reference, *inputs, tolerance=2e-5):
        results = []
        for function in (ours, reference):
            leaves = [x.clone().requires_grad_() for x in inputs]
            outputs = function(*leaves)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            generator = torch.Generator().manual_seed(1)
            sum((y * torch.randn(y.shape, generator=generator)).sum() for y in outputs).backward()
            results.append([*(y.detach() for y in outputs), *(x.grad for x in leaves)])
        for got, expected in zip(*results, strict=True):
            assert got.shape == expected.shape
            assert (got - expected).norm() <= tolerance * expected.norm()

    torch.manual_seed(0)
    return check
