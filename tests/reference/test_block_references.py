"""The block recipes' references, and the layouts for cuBLAS, against code that we did not write."""

import json

import pytest
import torch

from support import outside_data
from te_conformance.checks.test_block_casts import patchwork
from te_conformance.reference import blocks
from te_conformance.reference.formats import E4M3
from te_conformance.spec import BLOCK_SCALING, IN_BLOCKS, MXFP8, NVFP4, Recipe
from te_conformance.targets.scaled_mm import block_gemm
from te_conformance.targets.scaled_mm.blocks import cast

X = patchwork((256, 384), binades=6, seed=0)


def test_mxfp8_equals_torchaos_vectors():
    """From pytorch/ao's tests (BSD-3-Clause)."""
    cases = json.loads(outside_data("mxfp8_rceil_torchao.json").read_text())
    assert len(cases) == 7
    for case in cases:
        shift = 16 if case["dtype"] == "bfloat16" else 0
        x = (torch.tensor([case["input_bits"]]) << shift).int().view(torch.float32)
        ours = blocks.quantize(x, MXFP8.recipe, "input")
        assert ours.scales[0, 0] == blocks.e8m0(torch.tensor(case["scale_e8m0"]))
        assert ours.elements[0].tolist() == E4M3.decode(torch.tensor(case["e4m3_codes"])).tolist()


def test_mxfp8_equals_torchao():
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    theirs = mx.MXTensor.to_mx(X, torch.float8_e4m3fn, 32, mx.ScaleCalculationMode.RCEIL)
    ours = blocks.quantize(X, MXFP8.recipe, "input")
    assert torch.equal(ours.values, theirs.dequantize(torch.float32).double())


def test_block_scaling_equals_torchaos_power_of_two_scales():
    utils = pytest.importorskip("torchao.float8.float8_utils")
    maxima = X.unflatten(1, (-1, 128)).abs().amax(-1)
    theirs = utils.amax_to_scale(maxima, torch.float8_e4m3fn, round_scales_to_power_of_2=True)
    ours = blocks.quantize(X, BLOCK_SCALING.recipe, "input")
    assert torch.equal(1 / ours.scales[:, ::128], theirs.double())


@pytest.mark.parametrize("operand", ["input", "weight"])
def test_nvfp4_equals_tes_reference_quantizer(operand):
    """Runs under ci/te-on-cpu 2.21.0."""
    package = "transformer_engine.pytorch.custom_recipes"
    reference = pytest.importorskip(f"{package}.reference_nvfp4")
    formats = pytest.importorskip(f"{package}.reference_utils").Fp4Formats
    weight = operand == "weight"
    theirs = reference.NVFP4QuantizerRef(
        formats.E2M1, quant_tile_shape=(16 if weight else 1, 16), with_rht=not weight
    ).quantize(X)
    transposed = blocks.transposed(X, NVFP4.recipe, operand)
    copies = [
        (X, theirs.data, theirs.scale, theirs.global_amax_row),
        (transposed, theirs.data_t, theirs.scale_t, theirs.global_amax_col),
    ]
    for source, data, scales, amax in copies:
        ours = blocks.quantize(source, NVFP4.recipe, operand)
        assert torch.equal(ours.elements, reference.cast_from_fp4x2(data, torch.float32).double())
        assert torch.equal(ours.scales[:, ::16], scales.double() * amax.item() / 2688)


def test_the_hadamard_transform_cancels_in_a_product():
    torch.testing.assert_close(blocks.hadamard(X) @ blocks.hadamard(X).T, X.double() @ X.double().T)


def test_scales_and_fp4_are_laid_out_as_torchao_does_for_cublas():
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    kernels = pytest.importorskip("torchao.prototype.mx_formats.kernels")
    scales = torch.arange(256 * 12.0).view(256, 12)
    assert torch.equal(block_gemm.swizzled(scales), utils.to_blocked(scales).flatten())
    elements = cast(X, NVFP4.recipe, "input").elements
    theirs = kernels.pack_uint4(kernels.f32_to_f4_unpacked(elements))
    assert torch.equal(block_gemm.packed_fp4(elements), theirs)


@pytest.mark.parametrize("precision", IN_BLOCKS, ids=str)
@pytest.mark.parametrize("operand", ["input", "weight"])
def test_native_calls_pass_torchs_own_shape_rules(precision, operand):
    x, weight = torch.empty(224, 160, device="meta"), torch.empty(96, 160, device="meta")
    operands = cast(x, precision.recipe, "input"), cast(weight, precision.recipe, operand)
    assert block_gemm.native(*operands, precision.recipe.scaling).shape == (224, 96)


def test_a_recipe_without_blocks_is_not_judged_as_nvfp4():
    with pytest.raises(ValueError, match="current scaling has no blocks"):
        blocks.quantize(torch.ones(16, 16), Recipe("current"), "input")
