"""Programs, and the 8-bit product that only they run."""

import ctypes
import subprocess

import pytest
import torch

from k3.kernels import native, program
from k3.kernels.int8 import Int8Matrix, reference
from k3.kernels.program import Program
from k3.model.mx import pack_mxfp4, unpack_mxfp4

pytestmark = pytest.mark.skipif(not native.library(), reason="needs the C++ kernels")


@pytest.fixture(scope="module", params=["native", "haswell", "x86-64"])
def processor(request, tmp_path_factory):
    """The product has code for VNNI, for AVX2 and for neither."""
    if request.param != "native" and not torch.cpu._is_avx2_supported():
        pytest.skip("needs AVX2")
    path = tmp_path_factory.mktemp("kernels") / "int8.so"
    source = native._source([native._SOURCES / n / "cpu.cpp" for n in ("int8", "mx", "program")])
    flags = [*native._FLAGS, f"-march={request.param}", "-iquote", native._SOURCES]
    subprocess.run(["g++", *flags, "-xc++", "-", "-o", path], input=source, text=True, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "library", lambda: ctypes.PyDLL(path))
        patch.setattr(native, "_functions", {})
        patch.setattr(program, "_entry", program._entry.__wrapped__)
        yield


@pytest.mark.parametrize("rows", [1, 7, 8, 21])
@pytest.mark.parametrize("mxfp4", [False, True])
def test_the_int8_product_equals_the_reference(processor, rows, mxfp4):
    torch.manual_seed(0)
    weight, x = torch.randn(48, 160) * torch.logspace(-3, 1, 160), torch.randn(rows, 160)
    weight[:, :32] = x[0, 32:64] = 0
    weight[0], x[-1, 128:] = -3, -3  # The largest sums that a block can have.
    if mxfp4:
        matrix, values = Int8Matrix.of_mxfp4(*pack_mxfp4(weight)), unpack_mxfp4(*pack_mxfp4(weight))
    else:
        codes, scales = reference.round_weights(weight)
        matrix, values = Int8Matrix.rounded(weight), (codes * scales.float()).flatten(1)
        assert (values - weight).norm() < 0.01 * weight.norm()
    p, y = Program(), torch.empty(rows, 48)
    p.copy(*p.linears(p.named("x", 160), matrix), p.named("y", 48))
    p.finish()(rows, {"x": x, "y": y})
    torch.testing.assert_close(y, reference.int8_linear(x, values), atol=1e-3, rtol=1e-5)


def test_room_is_used_again_but_not_while_a_view_refers_to_it():
    p = Program()
    view = p.copy(p.named("x", 16)).columns(4, 8)
    for _ in range(50):
        p.add(p.copy(p.named("x", 16)), torch.ones(16))
    p.copy(view, p.named("y", 8))
    run = p.finish()
    for tokens in (3, 1, 40):
        x, y = torch.randn(tokens, 16), torch.empty(tokens, 8)
        run(tokens, {"x": x, "y": y})
        assert torch.equal(y, x[:, 4:12])
    assert p._scratch.nbytes == 2 * x.nbytes


def test_a_call_with_the_wrong_arguments_is_refused_as_it_is_written():
    with pytest.raises(ValueError, match="shorter"):
        Program().call("add_rows", 1, 1)
