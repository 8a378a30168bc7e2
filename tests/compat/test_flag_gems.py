"""FlagGems' spellings, and the log of which kernel served a call."""

import logging

import pytest
import torch
from torch.nn import functional as F

import tritops
from tests.support import BACKEND, DEVICE, fused_by_us, randn
from tritops.compat import flag_gems
from tritops.dispatch import selection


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


ALL = {"add", "native_layer_norm", "_softmax", "sum"}


def test_use_gems_adds_to_what_held_and_restores_it():
    flag_gems.only_enable(include=["layer_norm"])
    with flag_gems.use_gems(include=["add", "softmax"], exclude=["add", "fft"]):  # `exclude` is not even read.
        assert served_by_a_program() == ALL - {"sum"}
    with flag_gems.use_gems(["layer_norm"]):
        assert served_by_a_program() == ALL - {"native_layer_norm"}
    assert served_by_a_program() == {"native_layer_norm"}


def test_a_second_only_enable_adds_to_the_first():
    flag_gems.only_enable(["add"]), flag_gems.only_enable(include={"sum"})
    with pytest.warns(tritops.TritopsWarning, match="no ops") as caught:
        flag_gems.only_enable(include=[])
    assert served_by_a_program() == {"add", "sum"} and caught[0].filename == __file__
    tritops.disable(), flag_gems.only_enable(include="softmax")
    assert served_by_a_program() == {"_softmax"}


@pytest.mark.parametrize("include", ["default", None])
def test_the_default_lists(include):
    flag_gems.only_enable(include=include)
    assert flag_gems.all_registered_ops() == ["_softmax", "cumsum", "cumsum_"]
    flag_gems.enable(unused="default")
    assert served_by_a_program() == ALL


def test_ops_are_served_until_their_lib_is_destroyed():
    first, second = (torch.library.Library("aten", "IMPL") for _ in range(2))
    flag_gems.only_enable(first, ["add", "sum"])
    flag_gems.only_enable(lib=flag_gems.aten_lib, include=["sum"], registrar=flag_gems.registrar)
    flag_gems.enable(second, ["softmax"])
    assert served_by_a_program() == ALL - {"_softmax"}
    second._destroy()
    assert served_by_a_program() == {"add", "sum"}
    first._destroy()
    assert served_by_a_program() == {"sum"}


def test_a_destroyed_lib_switches_nothing_back_on():
    lib = torch.library.Library("aten", "IMPL")
    flag_gems.only_enable(include=["add"]), flag_gems.only_enable(lib, ["sum"])
    tritops.disable(), lib._destroy()
    assert not served_by_a_program()


def test_wrong_arguments_are_named_and_change_nothing():
    with pytest.raises(TypeError, match="unused="):
        flag_gems.enable(["add"])
    with pytest.raises(ValueError, match="registrar"):
        flag_gems.only_enable(include=["add"], registrar=object)
    assert not served_by_a_program()


def test_all_registered_keys():
    assert flag_gems.all_registered_keys() == []
    flag_gems.only_enable(include=["add", "softmax"])
    keys = set(flag_gems.all_registered_keys())
    assert {"add.Tensor", "add_.Tensor", "_softmax"} <= keys
    assert {key.partition(".")[0] for key in keys} == {"add", "add_", "_softmax"}


def test_the_first_vendor_variable_that_is_not_blank_counts(monkeypatch):
    for name, value in {"GEMS_VENDOR": " ", "FLAGGEMS_VENDOR": "AMD", "GEMS_BACKEND": "hygon"}.items():
        monkeypatch.setenv(name, value)
    assert flag_gems.vendor_name == "amd"


@pytest.mark.parametrize(
    "name, ours",
    [
        ("true_divide_", "div div_"),
        ("pow_tensor_scalar", "pow pow_"),
        ("where_self_out", "where"),
        ("fill_scalar_", "fill_"),
        ("add.Tensor", "add add_"),
        ("addmm_dtype_out", "addmm addmm_"),
        ("var_correction", "var"),
        ("softmax", "_softmax"),
        ("softmax_backward_out", "_softmax_backward_data"),
        ("dropout", "native_dropout"),
        (
            "conv2d",
            "_conv_depthwise2d _slow_conv2d_backward _slow_conv2d_forward conv_depthwise3d convolution"
            " convolution_backward slow_conv_dilated2d slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d",
        ),
        ("adaptive_avg_pool2d", "_adaptive_avg_pool2d"),
        ("weight_norm_interface_backward", "_weight_norm_interface_backward"),
    ],
)
def test_names_map_to_our_ops(name, ours, monkeypatch):
    monkeypatch.setenv("GEMS_VENDOR", "interpreter")  # It leaves no op to the vendor.
    flag_gems.only_enable(include=[name])
    assert flag_gems.all_registered_ops() == ours.split()


def test_every_spelling_has_kernels():
    known = {op.name for op in selection.aten_ops()}
    assert not [name for name, leaves in flag_gems._LEAVES.items() if not leaves or not set(leaves) <= known]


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


def test_a_file_may_lack_a_list_and_lie_in_the_home_folder(tmp_path, monkeypatch):
    flag_gems.only_enable(include=["neg"])  # The executor is loaded, so another home folder does not have it built.
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ops").write_text("include: [add]")
    with pytest.warns(tritops.TritopsWarning, match="no `exclude:`"):
        flag_gems.enable(unused="~/ops")
    assert "add" in flag_gems.all_registered_ops() and "sum" in flag_gems.all_registered_ops()


@pytest.mark.parametrize(
    "text, message",
    [
        (None, "cannot be read"),
        ("exclude: add", "no `exclude:`"),
        ("- add", "no `exclude:`"),
        ("exclude: [add]\nexclude: [sum]", "duplicate key"),
        ("[", "not YAML"),
    ],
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


def test_a_later_call_goes_on_recording(tmp_path):
    flag_gems.only_enable(None, ["add"], None, True, True, tmp_path / "ops.log")
    flag_gems.only_enable(include=["softmax"])
    served_by_a_program()
    assert [line.split()[0] for line in (tmp_path / "ops.log").read_text().splitlines()] == [
        "aten::add.Tensor:",
        "aten::_softmax:",
    ]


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
