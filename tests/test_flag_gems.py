"""FlagGems' spellings, and the log of which kernel served a call."""

import logging

import pytest
import torch
from support import BACKEND, DEVICE, fused_by_us, randn
from torch.nn import functional as F

import tritops
from tritops.compat import flag_gems


@pytest.fixture(autouse=True)
def _vendor(monkeypatch):
    monkeypatch.setenv("GEMS_VENDOR", BACKEND)


def served_by_a_program():
    tritops.reset_stats()
    x = randn(2, 8)
    F.layer_norm(x + x, [8]).softmax(1).sum(1)
    return {name for name, record in tritops.stats().items() if record.served} & {
        "add",
        "native_layer_norm",
        "_softmax",
        "sum",
    }


def test_enable_with_unused_ops():
    assert (flag_gems.device, flag_gems.vendor_name, flag_gems.all_registered_ops()) == (DEVICE, BACKEND, [])
    flag_gems.enable(unused=["softmax", "sum_dim"])
    assert served_by_a_program() == {"add", "native_layer_norm"} and "_softmax" not in flag_gems.all_registered_ops()


def test_use_gems_restores_what_held():
    flag_gems.only_enable(include=["layer_norm"])
    with flag_gems.use_gems(include=["add", "softmax"], exclude=["add"]):
        assert served_by_a_program() == {"_softmax"}
    assert served_by_a_program() == {"native_layer_norm"}


@pytest.mark.parametrize(
    "name, ours",
    [
        ("true_divide_", "div_"),
        ("pow_tensor_scalar", "pow"),
        ("where_self_out", "where"),
        ("fill_scalar_", "fill_"),
        ("add.Tensor", "add"),
        *((name, leaves[0]) for name, leaves in flag_gems._LEAVES.items()),
    ],
)
def test_names_map_to_our_ops(name, ours, monkeypatch):
    monkeypatch.setenv("GEMS_VENDOR", "interpreter")  # It leaves no op to the vendor.
    flag_gems.only_enable(include=[name])
    assert ours in flag_gems.all_registered_ops()


def test_a_name_that_we_lack_warns_and_the_others_are_served():
    with pytest.warns(tritops.TritopsWarning, match=r"fft .*softmux \(did you mean _softmax"):
        flag_gems.only_enable(include=["add", "fft", "softmux"])
    assert served_by_a_program() == {"add"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lists_in_a_yaml_file(tmp_path, encoding):
    (file := tmp_path / "ops.YAML").write_bytes(
        "Include:\r\n  - Add\r\n\r\nexclude:\r\n  - softmax\r\n".encode(encoding)
    )
    flag_gems.only_enable(include=str(file))
    assert served_by_a_program() == {"add"}
    flag_gems.enable(unused=file)
    assert served_by_a_program() == {"add", "native_layer_norm", "sum"}


@pytest.mark.parametrize(
    "text, message", [(None, "cannot be read"), ("include: [add]", "no `exclude:`"), ("[", "not YAML")]
)
def test_a_bad_file_is_named_and_changes_nothing(tmp_path, text, message):
    if text:
        (tmp_path / "ops.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"ops.yaml .*{message}"):
        flag_gems.enable(unused=str(tmp_path / "ops.yaml"))
    assert not served_by_a_program()


@pytest.mark.parametrize("once, count", [(False, 2), (True, 1)])
def test_record(tmp_path, once, count):
    with flag_gems.use_gems(include=["add"], record=True, once=once, path=str(tmp_path / "logs/ops.log")):
        served_by_a_program(), served_by_a_program()
    line = f"aten::add.Tensor: served on {BACKEND} by the generic kernel (flat)"
    assert (tmp_path / "logs/ops.log").read_text().splitlines() == [line] * count


def test_the_logger_says_whose_kernel_served(caplog):
    x = randn(3, 1, 41)
    with caplog.at_level(logging.DEBUG, "tritops"), tritops.enabled("threshold", backend="cambricon", rehearse=True):
        torch.threshold(x, 0, 1), torch.threshold(x.double(), 0, 1)
    assert "aten::threshold: served on cambricon by the cambricon kernel (flat)" in caplog.messages
    assert caplog.messages[-1] == "aten::threshold: handed back, the device lacks float64"


@pytest.mark.parametrize("shape", [(3, 2, 8), (9, 1, 4099)])
@pytest.mark.parametrize("learning", [False, True])
def test_fused_add_rms_norm_updates_both(shape, learning):
    x, residual, weight = randn(*shape), randn(*shape), randn(*shape[1:]).requires_grad_(learning)
    total = x + residual
    expected = F.rms_norm(total, shape[1:], weight, 1e-5)
    with fused_by_us("norm" if learning else "add_rms_norm_", real_tiles=True):
        first, second = flag_gems.fused_add_rms_norm(x, residual, shape[1:], weight)
    assert first is x and second is residual and x._version and residual._version
    torch.testing.assert_close((x, residual), (expected, total))
    if learning:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weight) for y in (x, expected)))


def test_fused_add_rms_norm_on_views_and_on_bad_input():
    both, weight = randn(3, 16), randn(8)
    before, (x, residual) = both.clone(), both.chunk(2, 1)
    with flag_gems.use_gems(include=["neg"]):
        with pytest.raises(ValueError, match="weight has shape"):
            flag_gems.fused_add_rms_norm(x, residual, [8], weight[:7])
        assert both.equal(before)
        flag_gems.fused_add_rms_norm(x, residual, [8], weight)
    total = sum(before.chunk(2, 1))
    torch.testing.assert_close(both, torch.cat([F.rms_norm(total, [8], weight, 1e-5), total], 1))


def test_the_other_fused_functions():
    x, y, weight, bias = randn(3, 8), randn(3, 8), randn(8), randn(8)
    expected = F.layer_norm(x + y, [8], weight, bias), F.silu(x) * y, F.gelu(x, approximate="tanh") * y, x + y
    with fused_by_us("norm", "gated"):
        normalised = flag_gems.skip_layer_norm(x, y, [8], weight, bias)
        results = normalised, flag_gems.silu_and_mul(x, y), flag_gems.gelu_and_mul(x, y, "tanh"), x + y
    torch.testing.assert_close(results, expected)
