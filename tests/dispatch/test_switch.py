"""The public switches, and the rules that hold over the whole registry."""

import pytest
import torch

import tritops
from tests.support import BACKEND, DEVICE, ON_GPU, assert_values, on, run_python, tensor
from tritops.dispatch.selection import aten_ops
from tritops.harness import environment
from tritops.runtime import registry
from tritops.runtime.errors import require


def called(function):
    tritops.reset_stats()
    function()
    return set(tritops.stats())


def arithmetic():
    x = tensor([1.0])
    torch.add(x, x, out=x).add_(x).mul(x)


def test_a_name_covers_its_in_place_and_out_forms():
    with on("add"):
        assert called(arithmetic) == {"add", "add_"}
    with tritops.enabled(["add*", "aten::mul"], "add_", backend=BACKEND):
        assert called(arithmetic) == {"add", "mul"}


def test_blocks_nest_and_restore_even_after_an_error():
    tritops.enable("mul", backend=BACKEND)
    with pytest.raises(ZeroDivisionError), on("add_"):
        with on([]):
            assert not called(arithmetic)
        assert called(arithmetic) == {"add_"}
        raise ZeroDivisionError
    assert called(arithmetic) == {"mul"}


def test_enabling_twice_needs_one_disable():
    tritops.enable(backend=BACKEND)
    tritops.enable(backend=BACKEND)
    assert called(arithmetic) >= {"add", "mul"}
    tritops.disable()
    assert not called(arithmetic)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"include": ["treshold"]}, ValueError, "did you mean threshold"),
        ({"exclude": "zzz*"}, ValueError, "list_ops"),
        ({"include": [torch.add]}, TypeError, "strings"),
        ({"backend": "abacus"}, ValueError, "the backends are .*nvidia, interpreter"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(arguments, error, message):
    with on("mul"):
        with pytest.raises(error, match=message):
            tritops.enable(**arguments)
        assert called(arithmetic) == {"mul"}


def test_a_composite_or_misspelt_name_is_explained():
    with pytest.raises(ValueError, match="composes it of other ops"):
        tritops.enable("cov", backend=BACKEND)
    with pytest.raises(ValueError, match=r"no overload sum\.dims; it has .*sum\.dim_IntList"):
        registry.op("sum.dims")(print)
    with pytest.raises(ValueError, match="no op of that name"):
        registry.op("sums")(print)


def test_hand_backs_are_counted_with_their_reason():
    x = tensor([1], torch.float16)
    with on(["mul", "remainder"]):
        products = x * 2**63, x * 1j, x.chalf() * x, x * 2
        assert_values(tensor([7], torch.int8).remainder(261), [2])
    assert [product.item() for product in products] == [torch.inf, 1j, 1, 2]
    assert tritops.stats()["mul"] == tritops.OpStats(1, {"unsupported argument": 1, "unsupported dtype": 2})
    assert tritops.stats()["mul"].handed_back == 3
    tritops.reset_stats()
    assert tritops.stats() == {}


def test_list_ops():
    names = tritops.list_ops()
    assert names == sorted(set(names)) and len(names) >= 200
    assert {"add", "add_", "_fused_adamw_", "_foreach_mul_"} <= set(names)


def test_no_override_removes_a_gradient():
    def autograd_kernel(op):
        table = torch._C._dispatch_dump_table(op.qualified_name).splitlines()
        return next(line for line in table if line.startswith(f"Autograd{DEVICE.upper()}:"))

    composites = [op for op in aten_ops() if "[math kernel]" in autograd_kernel(op)]
    with on():
        for op in composites:  # Attention brings a kernel of its own, whose gradients the oracle checks.
            assert ("[kernel]" if op.composite else "[autograd kernel]") in autograd_kernel(op)
    assert not {"rms_norm", "conv2d"} & set(tritops.list_ops())
    assert "aten::where.ScalarOther" not in {op.qualified_name for op in aten_ops()}


def test_import_is_light_and_no_accelerator_means_one_warning():
    output = run_python(
        """
        import sys, time, warnings, torch
        started = time.process_time()
        import tritops
        assert time.process_time() - started < 0.1 and "triton" not in sys.modules
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tritops.enable(), tritops.enable()
        torch.ones(2) + 1
        print([str(warning.message) for warning in caught], tritops.stats())
        """,
        TRITOPS_BACKEND="",
        CUDA_VISIBLE_DEVICES="",
    )
    assert output.count("no accelerator") == 1 and output.strip().endswith("{}")


@pytest.mark.skipif(ON_GPU, reason="the device is here")
def test_an_absent_device_is_an_error():
    with pytest.raises(RuntimeError, match="no nvidia device"):
        tritops.enable(backend="nvidia")


def test_tensors_on_other_devices_are_untouched():
    with on():
        result = torch.ones(2, device="meta") + 1
    assert result.is_meta and not tritops.stats()


def test_measuring_on_too_old_a_device_says_so(monkeypatch):
    monkeypatch.setattr(environment, "current_device", lambda setting: require(False, "the device is too old"))
    with pytest.raises(RuntimeError, match="cannot run on this device: the device is too old"):
        environment.resolve(BACKEND)
