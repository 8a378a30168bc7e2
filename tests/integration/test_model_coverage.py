"""With every op on, twenty models train a step and leave PyTorch nothing to compute that is in scope."""

import collections
import copy

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import tritops
from tests.integration.trainees import TRAINEES
from tests.support import DEVICE, ON_GPU, on
from tritops.dispatch import selection
from tritops.harness import operator_set
from tritops.harness.profiling import attribution

QUICK = "llama", "bert", "mixtral"
# Transfers, and the range of dimensions that `repeat` makes on the host, which only the interpreter sees.
ON_HOST = {(op, "devices differ") for op in ("_to_copy", "copy_", *["arange"] * (not ON_GPU))}
ON_HOST.add(("_to_copy", "scalar on the host"))
# PyTorch copies within a device only for a `copy_` that was handed back, which `stats` shows.
ALLOWED_KERNELS = "tritops", "Memcpy", "Memset"


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", list(TRAINEES) if ON_GPU or metafunc.config.getoption("--full") else QUICK)


@pytest.fixture(autouse=True)
def _without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def outwards(event):
    while event:
        yield event
        event = event.cpu_parent


def overload_of(event):
    return f"{event.name}.{event.overload_name}".removesuffix(".")


def computed_by_pytorch(events):
    """Counts the ATen calls that did work of their own: a GPU shows it by its kernels, and the CPU by the dispatcher.

    A kernel belongs to the innermost op around it, which for torchvision's `nms` and `roi_align` is not ATen's.
    """
    ours, found = {op.qualified_name for op in selection.aten_ops()}, collections.Counter()
    for event in events:
        if not event.name.startswith("aten::"):
            continue
        if ON_GPU:
            worked = any(not kernel.name.startswith(ALLOWED_KERNELS) for kernel in event.kernels)
        else:
            worked = (
                not any(overload_of(each) in ours for each in outwards(event))
                and attribution._computes(event.name)
                and torch._C._dispatch_has_kernel_for_dispatch_key(overload_of(event), "CPU")
            )
        if worked and not any(operator_set._out_of_scope(each.name.removeprefix("aten::")) for each in outwards(event)):
            found[overload_of(event).removeprefix("aten::")] += 1
    return found


def gaps_in(function):
    """Calls the function, and returns a line for each op and reason that left work to PyTorch."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * ON_GPU]
    options = torch.profiler._ExperimentalConfig(capture_overload_names=True)
    tritops.reset_stats()
    with profile(activities=activities, experimental_config=options, acc_events=True) as profiler:
        function()
    events = profiler.events()
    assert not ON_GPU or any(event.kernels for event in events), "the profiler saw no kernel"
    handed_back = [
        f"{op} was handed back ({calls}): {reason}"
        for op, record in tritops.stats().items()
        for reason, calls in record.reasons.items()
        if (op, reason) not in ON_HOST
    ]
    return handed_back + [f"{op} ran in PyTorch ({calls})" for op, calls in computed_by_pytorch(events).items()]


def without_randomness(model):
    """Only batch norms go on training, and torchvision's detectors, which would otherwise return no loss."""
    for module in model.modules():
        is_detector = type(module).__module__.startswith("torchvision.models.detection")
        module.training = is_detector or isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d)
    return model


def train(model, loss_of):
    """Returns the losses before and after a step without randomness, and then takes a step with it."""
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        return loss.item()

    without_randomness(model)
    losses = [step(), loss_of(model).item()]
    model.train()
    return [*losses, step()]


def test_a_training_step_runs_on_our_kernels(name):
    model, loss_of = TRAINEES[name]()
    model.to(DEVICE)
    expected, losses = train(copy.deepcopy(model), loss_of), []
    with on("*"):  # On NVIDIA, `randperm` draws other numbers than PyTorch's, and so must be named.
        gaps = gaps_in(lambda: losses.extend(train(model, loss_of)))
    if losses[:2] != pytest.approx(expected[:2], rel=1e-4):
        gaps.append(f"the losses before and after a step are {losses[:2]}, and PyTorch's are {expected[:2]}")
    if gaps:
        pytest.fail("\n".join(gaps), pytrace=False)
    assert torch.tensor(losses).isfinite().all()


def test_work_that_is_left_to_pytorch_is_found():
    x, counts = torch.rand(4, 4, device=DEVICE) + 1, torch.ones(4, dtype=torch.int64, device=DEVICE)

    def program():
        torch.fft.rfft(x.t()[0].neg().cpu().to(DEVICE))
        torch.mul(x, x, out=x.new_empty(0))
        torch._standard_gamma_grad(x, x)
        counts.random_()  # Only the overloads with bounds have a kernel.

    with on():
        gaps = gaps_in(program)
    assert "mul was handed back (1): out= has another shape" in gaps
    assert {gap.split()[0].partition(".")[0] for gap in gaps} == {"mul", "_standard_gamma_grad", "random_"}
