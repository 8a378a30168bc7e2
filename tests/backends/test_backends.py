"""Detection and the vendors' records, against stand-ins for their builds of torch, and backends from other packages."""

import contextlib
import dataclasses
import functools
import importlib.machinery
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

import tritops
from tests.support import BACKEND, install, run_python
from tritops import backends
from tritops.dispatch import switch
from tritops.runtime import triton_private
from tritops.runtime.execution import cuda
from tritops.runtime.planning import signature
from tritops.runtime.planning.target import Target
from tritops.runtime.registry import OPS

ROOT = Path(__file__).parents[2]
PLUGINS = {"mthreads": "musa", "cambricon": "mlu", "ascend": "npu", "enflame": "gcu"}


@pytest.fixture
def machine(monkeypatch):
    """One with a `cuda` device, and new records."""
    fresh = {name: dataclasses.replace(backend) for name, backend in backends.available().items()}
    monkeypatch.setattr(backends, "available", lambda: fresh)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", None)  # It would start the driver, as would the next.
    monkeypatch.setattr(torch.cuda, "get_device_capability", None)
    monkeypatch.setattr(torch.version, "cuda", "12.9")
    monkeypatch.delenv("TRITOPS_BACKEND", raising=False)
    return functools.partial(monkeypatch.setattr, raising=False)


@pytest.fixture
def plug_in(machine, monkeypatch):
    def plug(device_type, **properties):
        module = ModuleType(f"torch_{device_type}")
        module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        found = SimpleNamespace(**{"name": "chip", "major": 9, "max_threads_per_multi_processor": 1536, **properties})
        device = SimpleNamespace(
            is_available=lambda: True,
            device_count=lambda: 1,
            get_device_properties=lambda _: found,
            get_device_name=lambda _: "chip",
        )
        machine(torch, device_type, device)
        machine(torch, "get_device_module", lambda name: getattr(torch, name))

    return plug


@pytest.mark.parametrize(
    "expected, attributes, hip, compilers",
    [
        ("nvidia", {}, None, {"nvidia", "amd"}),
        ("amd", {}, "6.4", {"nvidia", "amd"}),
        ("hygon", {"__hcu_version__": "1"}, "6.3", {"amd"}),
        ("hygon", {}, "6.3", {"hcu"}),
        ("metax", {"__version__": "2.10.0+metax3"}, None, set()),
        ("metax", {}, None, {"metax"}),
        ("thead", {"__version__": "2.9.0+ppu2"}, None, set()),
        ("thead", {}, None, {"ppu", "nvidia"}),
        (None, {"corex": True}, None, {"nvidia"}),  # Iluvatar
        (None, {"__version__": "2.9.0+cu129"}, None, {"xpu"}),  # Kunlunxin
    ],
)
def test_vendors_that_share_cuda_are_told_apart(machine, expected, attributes, hip, compilers):
    for name, value in attributes.items():
        machine(torch, name, value)
    machine(subprocess, "Popen", None)
    machine(torch.version, "hip", hip)
    machine(triton_private, "backend_names", lambda: compilers)
    present = [name for name, backend in backends.available().items() if backend.automatic and not backend.absence()]
    assert present == ([expected] if expected else []) and getattr(backends.detect(), "name", None) == expected


@pytest.mark.parametrize("name, device_type", [*PLUGINS.items(), ("intel", "xpu")])
def test_a_device_of_its_own_type_comes_before_cuda(plug_in, machine, name, device_type):
    machine(subprocess, "Popen", None)
    plug_in(device_type)
    assert backends.detect().name == name


@pytest.mark.parametrize(
    "name, properties, expected, lacks",
    [
        ("mthreads", {"major": 2, "minor": 1}, {"lanes": 128, "max_warps": 4}, {torch.float64, torch.bfloat16}),
        ("mthreads", {"major": 3, "minor": 1}, {"lanes": 32, "architecture": "31", "cores": 7}, {torch.float64}),
        ("cambricon", {"major": 3}, {"grid": 7, "max_warps": 1}, {torch.float64, torch.bfloat16}),
        ("ascend", {"vector_core_num": 48}, {"grid": 48}, {torch.float64}),
        ("enflame", {}, {"grid": 12, "pointer_tables": False}, {torch.float64, torch.int64}),
        ("intel", {"gpu_subslice_count": 5, "max_work_group_size": 1024, "has_fp64": True}, {"cores": 5}, set()),
        ("amd", {"gcnArchName": "gfx1100:xnack-", "warp_size": 32}, {"lanes": 32, "architecture": "gfx1100"}, set()),
        ("hygon", {"shared_memory_per_block": 65536}, {"lanes": 64, "shared_bytes": 65536}, set()),
        ("nvidia", {"shared_memory_per_block": 1, "shared_memory_per_block_optin": 9}, {"shared_bytes": 9}, set()),
    ],
)
def test_a_record_reads_its_device(plug_in, name, properties, expected, lacks):
    backend = backends.choose(name)
    plug_in(backend.device_type, multi_processor_count=7, **properties)
    device = backend.describe(0)
    assert {key: getattr(device, key) for key in expected} == expected and device.name == "chip"
    assert backends.choose("nvidia").typical.dtypes - device.dtypes == lacks


@pytest.mark.parametrize("name, device_type", PLUGINS.items())
def test_a_missing_plugin_is_named(name, device_type):
    with pytest.raises(RuntimeError, match=f"needs the package torch_{device_type}, which is not installed"):
        tritops.enable(backend=name)


def test_a_plugin_that_cannot_load_is_named_and_not_detected(machine, monkeypatch, tmp_path):
    (tmp_path / "torch_mlu.py").write_text("raise OSError('libcnrt.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    assert backends.detect().name == "nvidia"
    with pytest.raises(RuntimeError, match=r"torch_mlu, which fails to import: libcnrt\.so"):
        tritops.enable(backend="Cambricon")


def test_a_misspelt_backend_gets_the_nearest():
    with pytest.raises(ValueError, match="did you mean mthreads"):
        tritops.enable(backend="mthread")


def test_an_impossible_device_is_refused():
    with pytest.raises(ValueError, match="lanes must be a power of two"):
        backends.Device(cores=1, lanes=0, max_warps=1, shared_bytes=1)


@pytest.mark.parametrize("everything", [False, True])
def test_ops_left_to_the_vendor_need_everything(everything):
    names = {op.name for op in switch.resolve(None, None, "amd", everything, True).ops}
    assert "add" in names and ("mm" in names) == everything


@pytest.mark.parametrize("rehearsed, threads", [(None, 128), ("nvidia", 128), ("amd", 256), ("cambricon", 256)])
def test_a_gpu_compiles_a_plan_with_the_threads_that_it_was_made_for(plug_in, machine, rehearsed, threads):
    plug_in("cuda", multi_processor_count=132, shared_memory_per_block_optin=227 << 10, warp_size=32)
    torch.cuda.device = lambda _: contextlib.nullcontext()
    machine(triton_private, "current_target", lambda: triton_private.GPUTarget("cuda", 90, 32))
    platform, op = backends.connect(backends.choose(rehearsed), rehearsed is not None), OPS["aten::neg"]
    words = signature.encode(op, [torch.empty(1 << 20)], "cpu").words
    [launch] = Target(platform).plan(op, words).launches
    assert isinstance(platform, cuda.Cuda) and platform.host.name == "nvidia"
    assert cuda.verified_abi(launch.variant, platform.prepare(launch.variant, 0)).threads == threads


def test_a_gpu_that_is_too_old_is_left_to_pytorch(plug_in):
    plug_in("cuda", major=7, name="Tesla T4")
    op, target = OPS["aten::neg"], Target(backends.connect(backends.choose("nvidia")))
    with pytest.warns(tritops.TritopsWarning, match="leaves the Tesla T4 to PyTorch"):
        assert not target.plan(op, signature.encode(op, [torch.empty(8)], "cpu").words).served


def test_an_installed_package_adds_a_backend(tmp_path):
    site = install(ROOT / "examples" / "port", tmp_path)
    output = run_python(
        """
        import logging, torch, tritops
        logging.basicConfig(), logging.getLogger("tritops").setLevel("DEBUG")
        for size in (100, 60_000):
            x = torch.randn(size, device=DEVICE)
            with tritops.enabled("tanh", backend="acme", rehearse=True):
                ours = x.tanh()
            torch.testing.assert_close(ours, x.tanh())
        """,
        PYTHONPATH=site,
    )
    assert output.index("on acme by the generic kernel (flat)") < output.index("on acme by the acme kernel (flat)")
    assert (ROOT / "examples/port/tritops_acme.py").read_text() in (ROOT / "docs/porting.md").read_text()


def test_a_package_that_is_broken_costs_one_warning(tmp_path):
    (tmp_path / "broken-1.dist-info").mkdir()
    (tmp_path / "broken-1.dist-info/METADATA").write_text("Name: broken\nVersion: 1\n")
    (tmp_path / "broken-1.dist-info/entry_points.txt").write_text("[tritops.backends]\nbroken = math:pi\n")
    program = f"import tritops; tritops.enable('add'), tritops.enable('mul'); print('on {BACKEND}')"
    output = run_python(program, PYTHONPATH=tmp_path)
    assert output.count("cannot load the backend broken from math:pi: it is a float") == 1
