"""TransformerEngine's fp8 list functions, against what its source computes."""

from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.compat import sources
from tests.compat.lists import SHAPES, assert_rounded, doubles, draw_list, flag, positive
from tests.compat.sources import BETA1, BETA2, EPS
from tests.support import DEVICE, examples, fused_by_us, on, randn, tensor
from tritops.compat import transformer_engine as te

apply = te.multi_tensor_applier
FORMATS = {7: torch.float8_e4m3fn, 8: torch.float8_e5m2}
LARGEST = torch.finfo(torch.float32).max


@examples(8)
@given(st.data(), SHAPES.filter(lambda shapes: set(shapes) != {(0,)}), st.booleans())
def test_scales(data, shapes, power_of_two):
    amaxes, scales, inverses = (draw_list(data, shapes, torch.float32, positive) for _ in range(3))
    with fused_by_us("apex_fp8_scales_"):
        apply(te.multi_tensor_compute_scale_and_scale_inv, flag(1), [amaxes, scales, inverses], 448, power_of_two, 0.25)
    expected = [(448 / amax.double().clamp_min(0.25)).float() for amax in amaxes]
    expected = [scale.double().log2().floor().exp2().float() for scale in expected] if power_of_two else expected
    torch.testing.assert_close([scales, inverses], [expected, [1 / scale for scale in expected]], rtol=0, atol=0)


@pytest.mark.parametrize("power_of_two, largest", [(False, LARGEST), (True, 2.0**127)])
def test_scales_of_amaxes_that_have_none(power_of_two, largest):
    amax, found = tensor([0, inf, nan, 1e-38, 112]), flag()
    scale, inverse = torch.empty_like(amax), torch.empty_like(amax)
    with fused_by_us("apex_fp8_scales_"):
        apply(te.multi_tensor_compute_scale_and_scale_inv, found, [[amax], [scale], [inverse]], 448, power_of_two, 0)
    assert scale.tolist() == [1, 1, 1, largest, 4] and torch.equal(inverse, 1 / scale) and found == 0


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu], ids=str)
def test_e8m0_scales_of_every_amax(dtype):
    amax = torch.arange(1 << 15, device=DEVICE).short().view(torch.bfloat16)
    inverse = torch.empty_like(amax, dtype=dtype)
    with fused_by_us("apex_e8m0_scales_"):
        apply(te.multi_tensor_compute_scale_inv_e8m0, None, [[amax], [inverse]])
    ratio = (amax.float() * tensor(1 / 448)).double().cpu()  # CUDA's logarithm of a power of two need not be whole.
    exponent = (ratio.log2().ceil() + 127).clamp(0, 254).nan_to_num(255)
    torch.testing.assert_close(inverse.view(torch.uint8).cpu(), exponent.byte())


def encoded(x, dtype):
    """PyTorch's own cast, with the saturation of CUDA's."""
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype).view(torch.uint8)


@examples(12)
@given(st.data(), SHAPES, st.sampled_from(list(FORMATS)), st.sampled_from([0, 1]), st.booleans(), st.booleans())
def test_adam_with_fp8_parameters(data, shapes, code, mode, corrected, as_bytes):
    grads, params = draw_list(data, shapes), draw_list(data, shapes, torch.uint8, positive)
    state = [draw_list(data, shapes, torch.float32, make) for make in (randn, positive, randn)]
    scales, amaxes, inverses = meta = positive(3, len(shapes), 1) * tensor([300, 3, 1]).view(3, 1, 1)
    before, old_amaxes = [doubles(tensors) for tensors in (grads, *state)], amaxes.clone()
    lists = [grads, params if as_bytes else [x.view(FORMATS[code]) for x in params], *state, *map(list, meta)]
    with fused_by_us("apex_adam_fp8_"):
        te.multi_tensor_adam_fp8(0, flag(1), lists, 0.1, BETA1, BETA2, EPS, 3, mode, corrected, 0.3, code)
    for index, (g, m, v, p) in enumerate(zip(*before)):
        update, m, v = sources.lamb_stage1(g, p, m, v, 3, corrected, 0.3, 1, mode, 0, 1)  # That is Adam's update.
        assert_rounded([grads[index], *(tensors[index] for tensors in state)], [g, m, v, p - 0.1 * update])
        master = state[-1][index]
        assert torch.equal(params[index], encoded(master * scales[index, 0], FORMATS[code]))
        assert amaxes[index] == torch.cat([master.abs().flatten(), old_amaxes[index]]).max()
    assert torch.equal(inverses, 1 / scales)


@pytest.mark.parametrize("dtype", FORMATS.values(), ids=str)
def test_every_half_precision_value_and_its_neighbours_round_as_in_pytorch(dtype):
    values = torch.arange(-(1 << 15), 1 << 15, device=DEVICE).short().view(torch.half).float()
    master = torch.cat([values, values.nextafter(tensor(inf)), values.nextafter(tensor(-inf))])
    param, (scale, amax, inverse) = torch.empty_like(master, dtype=torch.uint8), tensor([[1], [0], [0]])
    grad, exp_avg, exp_avg_sq = master.new_zeros(3, len(master))
    lists = [[x[:0], x] for x in (grad, param, exp_avg, exp_avg_sq, master.clone())]
    lists += [[tensor([1]), x] for x in (scale, amax, inverse)]
    with fused_by_us("apex_adam_fp8_"):
        apply(te.multi_tensor_adam_fp8, flag(), lists, 0.0, BETA1, BETA2, EPS, 1, 1, 1, 0.0, dtype)
    assert torch.equal(param, encoded(master, dtype).where(master == master, 0x7F)) and amax == inf


def test_bad_lists_name_their_fault():
    one, half = tensor([7]), tensor([1], torch.bfloat16)
    lists = [[x] for x in (one, half.byte(), *(tensor([1]) for _ in range(6)))]
    adam = te.multi_tensor_adam_fp8, flag()
    settings = 0.1, BETA1, BETA2, EPS, 1, 1, 1, 0.0
    calls = {
        "fp8_dtype must be one of": (*adam, lists, *settings, 6),
        "expected 8 tensor lists": (*adam, lists[:5], *settings, 7),
        "the parameters must be": (*adam, [lists[0], [half], *lists[2:]], *settings, 7),
        "wrong dtype or size": (*adam, [*lists[:7], [tensor([1, 1])]], *settings, 7),
        "the amaxes must be torch.float32": (
            te.multi_tensor_compute_scale_and_scale_inv,
            flag(),
            [[half], [one], [one]],
            1,
            0,
            0,
        ),
        "the inverse scales must be torch.uint8": (te.multi_tensor_compute_scale_inv_e8m0, None, [[half], [one]]),
        "takes None": (te.multi_tensor_compute_scale_inv_e8m0, flag(), [[half], [one]]),
    }
    for message, call in calls.items():
        with on([]), pytest.raises(RuntimeError, match=message):
            apply(*call)
    assert one == 7 and all(x == 1 for [x] in lists[1:])
