import pytest
import torch

from k3.kernels.mx import reference, round_mxfp4, round_mxfp8
from k3.model.mx import pack_mxfp4, pack_mxfp8, unpack_mxfp4, unpack_mxfp8

FORMATS = [
    pytest.param(pack_mxfp4, unpack_mxfp4, round_mxfp4, torch.float4_e2m1fn_x2, id="mxfp4"),
    pytest.param(pack_mxfp8, unpack_mxfp8, round_mxfp8, torch.float8_e4m3fn, id="mxfp8"),
]


@pytest.fixture
def values():
    """Blocks of many sizes, blocks full of ties, and a block of zeros of both signs."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(3, 40, 64, generator=generator)
    sizes = torch.randint(-100, 100, (3, 40, 1), generator=generator).float().exp2()
    ties = torch.randint(-511, 512, (3, 40, 64), generator=generator) / 64
    return torch.cat([noise * sizes, ties, (ties * 4).round() / 4, noise[:, :1] * 0], dim=1)


@pytest.mark.parametrize(("pack", "unpack", "rounded", "dtype"), FORMATS)
def test_bytes_and_values_equal_torchao(values, pack, unpack, rounded, dtype):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

    rule = ScaleCalculationMode.EVEN if pack is pack_mxfp4 else ScaleCalculationMode.FLOOR
    their_scale, theirs = to_mx(values, dtype, 32, rule)
    elements, scale = pack(values)
    assert torch.equal(scale, their_scale.view(torch.uint8))
    assert torch.equal(elements.view(torch.uint8), theirs.view(torch.uint8))
    assert torch.equal(
        unpack(elements, scale), to_dtype(theirs, their_scale, dtype, 32, torch.float32)
    )


@pytest.mark.parametrize(("pack", "unpack", "rounded", "dtype"), FORMATS)
def test_packing_keeps_the_bits_that_training_rounds_to(
    values, pack, unpack, rounded, dtype, kernels
):
    values = torch.cat([values, values[:, 40:80] * 2.0**-130], dim=1)
    trained = reference.round_mx(values, reference.E2M1 if pack is pack_mxfp4 else reference.E4M3)
    for ours in (rounded(values), unpack(*pack(values))):
        assert torch.equal(ours.view(torch.int32), trained.view(torch.int32))


def test_ties_go_to_the_even_code_and_the_first_column_to_the_low_bits():
    row = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -6.9] * 4) / 8
    packed, scale = pack_mxfp4(row)
    assert packed[:4].tolist() == [0x20, 0x42, 0x64, 0xF6]
    assert scale.tolist() == [127 - 3]


def test_weights_packed_under_another_scale_rule_repack_without_loss():
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(0, 256, (8, 16), generator=generator, dtype=torch.uint8)
    for largest in (0xDD, 0xBB, 0x99):
        weights = unpack_mxfp4(codes & largest, torch.full((8, 1), 120, dtype=torch.uint8))
        assert torch.equal(unpack_mxfp4(*pack_mxfp4(weights)), weights)


@pytest.mark.parametrize("fault", [float("nan"), float("inf")])
def test_a_diverged_weight_does_not_come_back_as_a_number(fault):
    row = torch.ones(64)
    row[3] = fault
    restored = unpack_mxfp4(*pack_mxfp4(row))
    assert restored[:32].isnan().all()
    assert torch.equal(restored[32:], row[32:])


@pytest.mark.parametrize("change", [0.999, 1.001])
def test_packed_weights_survive_a_small_step_of_further_training(kernels, change):
    packed = round_mxfp4(torch.randn(64, 64, generator=torch.Generator().manual_seed(0)))
    assert torch.equal(round_mxfp4(packed * change), packed)
