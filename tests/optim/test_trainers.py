"""Optimizers that unscale and skip by themselves, inside Accelerate and Lightning."""

import copy
import functools
from math import inf

import pytest
import torch
from torch import nn

from tests.optim.optim_support import kernels
from tests.support import DEVICE, assert_values
from tritops import optim
from tritops.compat import apex

CAPTURABLE = functools.partial(apex.FusedAdam, capturable=True)
pytestmark = pytest.mark.filterwarnings("ignore:GradScaler is going to stop passing itself")


@pytest.fixture
def accelerate():
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.Accelerator(cpu=DEVICE == "cpu")
    yield accelerate
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("scaler_kind", [torch.amp.GradScaler, optim.GradScaler])
@pytest.mark.parametrize(
    "kind, dtype, unscale_first",
    [
        (optim.Adam, torch.float32, False),
        (optim.Adam, torch.float32, True),
        (functools.partial(optim.SGD, master_weights=True), torch.half, False),
        (CAPTURABLE, torch.float32, False),
        (CAPTURABLE, torch.float32, True),
    ],
)
def test_accelerate_sees_skipped_steps(kind, dtype, unscale_first, scaler_kind, accelerate):
    param, scaler = nn.Parameter(torch.ones(2, dtype=dtype, device=DEVICE)), scaler_kind(DEVICE, 4.0)
    inner = kind([param], lr=0.25)
    schedule = torch.optim.lr_scheduler.ExponentialLR(inner, 0.5)
    optimizer = accelerate.optimizer.AcceleratedOptimizer(inner, scaler=scaler)
    schedule = accelerate.scheduler.AcceleratedScheduler(schedule, optimizer)
    with kernels():
        for grad in (inf, 1, inf, 1):
            scaler.scale((param.float() * grad).sum()).backward()
            if unscale_first:
                scaler.unscale_(inner)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
            assert optimizer.step_was_skipped is (grad == inf)
    assert_values(param.detach(), [0.625] * 2)
    assert scaler.get_scale() == 1


@pytest.mark.parametrize("kind", [optim.Adam, CAPTURABLE])
def test_a_stock_scaler_leaves_unscaling_to_a_copy_too(kind):
    optimizer = copy.deepcopy(kind([torch.ones(2, dtype=torch.half, device=DEVICE)], 0.25))
    [param], scaler = optimizer.param_groups[0]["params"], torch.amp.GradScaler(DEVICE, 4.0)
    param.grad = scaler.scale(torch.ones(2, device=DEVICE)).half()  # `unscale_` would refuse fp16.
    with kernels():
        scaler.step(optimizer)
    assert param.tolist() == [0.75] * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "dtype, clip, scaler_kind, expected",
    [
        (torch.float32, 1.0, torch.amp.GradScaler, [0.4, 0.2]),
        (torch.float32, 1.0, optim.GradScaler, [0.4, 0.2]),
        (torch.half, None, torch.amp.GradScaler, [-2, -3]),
    ],
)
def test_lightning_clips_and_skips(dtype, clip, scaler_kind, expected, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    from lightning.fabric.plugins.environments import LightningEnvironment

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2, dtype=dtype))

        def training_step(self, batch):
            return (self.weight.float() * batch).sum()

        def configure_optimizers(self):
            return optim.SGD(self.parameters(), lr=1.0, master_weights=True)

    # On a CPU, precision="16-mixed" would choose bf16 and no scaler. On a GPU it makes this plugin.
    precision = lightning.plugins.MixedPrecision("16-mixed", DEVICE, scaler_kind(DEVICE, 4.0))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    model, batches = Model(), torch.utils.data.DataLoader(torch.tensor([[inf, 1], [3, 4]]))
    trainer = lightning.Trainer(
        accelerator=DEVICE,
        devices=1,
        plugins=[precision, LightningEnvironment()],
        gradient_clip_val=clip,
        max_epochs=1,
        default_root_dir=tmp_path,
        **quiet,
    )
    with kernels():
        trainer.fit(model, batches)
    assert_values(model.weight.detach().to(DEVICE), expected)
    assert precision.scaler.get_scale() == 2
