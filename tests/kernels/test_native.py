import shutil

import pytest
import torch

from k3.kernels import native


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_kernels_build_wherever_there_is_a_compiler():
    """Otherwise the tests of the C++ path would all skip, and nobody would know."""
    assert native.library()


def test_a_missing_compiler_is_reported(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="Install g"):
        assert native.library.__wrapped__() is None


def test_a_kernel_refuses_arguments_of_the_wrong_number_or_kind():
    if not native.library():
        pytest.skip("the C++ kernels cannot be built here")
    x = torch.zeros(8)
    for arguments in [(8, 1.0, 1.0, x, x), (8.5, 1.0, 1.0, x, x, x), (8, 1.0, 1.0, x, "x", x)]:
        with pytest.raises((TypeError, AttributeError)):
            native.call("situ_glu_forward", *arguments)
