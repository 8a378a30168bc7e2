"""What the tests of optimizers share."""

import contextlib

import pytest
import torch

import tritops
from tests.support import DEVICE, ON_GPU, on


@contextlib.contextmanager
def kernels():
    """A GPU needs no switch. Fails unless our kernels took every call."""
    with contextlib.nullcontext() if ON_GPU else on([]):
        yield
    stats = [record for name, record in tritops.stats().items() if name.startswith(("optim_", "apex_"))]
    assert stats and not any(record.handed_back for record in stats), tritops.stats()


@pytest.fixture(params=["kernels", "no backend"])
def device(request):
    if request.param == "kernels":
        with kernels():
            yield DEVICE
    else:
        yield "cpu"
        assert not tritops.stats()


def settings_of(info, config):
    """PyTorch's table of an optimizer's arguments. Without --full, the fewest rows that use each kind of argument."""
    rows = list(enumerate(case.kwargs for case in info.optim_inputs_func(device=DEVICE, dtype=torch.float32)))
    if config.getoption("--full") or ON_GPU:
        return rows
    kinds = {index: {(key, type(value), not value) for key, value in _plain(row).items()} for index, row in rows}
    chosen, unseen = [], set().union(*kinds.values())
    for refused in (False, True):  # PyTorch refuses `capturable` on the CPU, so such a row stands for nothing else.
        fitting = [(index, row) for index, row in rows if bool(row.get("capturable")) == refused]
        while fitting and kinds[(best := max(fitting, key=lambda row: len(kinds[row[0]] & unseen)))[0]] & unseen:
            chosen.append(best)
            unseen -= kinds[best[0]]
    return chosen or rows


def _plain(settings):
    return {key: value[0] if isinstance(value, tuple) else value for key, value in settings.items()}
