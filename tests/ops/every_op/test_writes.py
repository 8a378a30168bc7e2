"""No plan writes an argument without saying so. Executors give only a declared one memory of its own to write."""

import collections
import dataclasses

import pytest
import torch

import tritops
from tests.compat import calls as compat_calls
from tests.fusion.test_fuse import large_calls as fused_graph_calls
from tests.ops import test_paged_cache, test_spans, test_varlen_attention
from tests.serving.calls import small_calls as serving_calls
from tests.support import DEVICE, fused_by_us, on, randn, served
from tritops import fused, optim
from tritops.compat import apex, flag_gems
from tritops.dispatch import selection, switch
from tritops.harness.cases.from_schema import Case
from tritops.harness.cases.recipe import recipe_for
from tritops.harness.conformance.agreement import replicate, tensors_in
from tritops.harness.conformance.oracle import Oracle
from tritops.optim import Muon
from tritops.optim.averaging import AveragedModel
from tritops.runtime.registry import OPS, Role


def memory(x):
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


def undeclared_writes(op, overload, arguments):
    """The names of the arguments that the call changes, less those that its op declares."""
    args, kwargs = replicate(arguments)
    names = [argument.name for argument in op.schema.arguments]
    before, after = dict(zip(names, arguments[0])) | arguments[1], dict(zip(names, args)) | kwargs
    names_on = [op.name] if overload.namespace == "aten" else []
    with switch.applied(switch.resolve(names_on, None, op.backends[0], True, True)) if op.backends else on(names_on):
        overload(*args, **kwargs)
    return [
        name
        for name, role in zip(names, op.roles)
        if not role & Role.WRITTEN
        for a, b in zip(tensors_in(before.get(name)), tensors_in(after.get(name)))
        if not torch.equal(memory(a), memory(b))
    ]


def smallest_call(name):
    dtypes, shapes = recipe_for(name).dtypes, recipe_for(name).shapes
    case = Case(name, torch.float32 if torch.float32 in dtypes else dtypes[0], shapes.checked[0])
    return case.overload, case.arguments(DEVICE)


def call_every_own_op():
    x, residual, weight, head = (randn(*shape).requires_grad_() for shape in ((6, 8), (6, 8), (8,), (300, 8)))
    target, angles = torch.arange(6, device=DEVICE), randn(1, 6, 8)
    y, total = fused.rms_norm(x, (8,), weight, residual=residual)
    y = fused.silu_and_mul(*fused.rotary_embedding(y[None, None], total[None, None], angles, angles))[0, 0]
    (fused.cross_entropy(y, target) + fused.linear_cross_entropy(y, head, target)).backward()
    up, bias, chosen = randn(3, 8, 8).requires_grad_(), randn(3, 8).requires_grad_(), target.view(6, 1) % 3
    fused.experts(x, chosen, randn(6, 1), up, up, torch.tanh, up_bias=bias).sum().backward()
    fused.attention(*[x[None, None]] * 3, sinks=weight[:1]).sum().backward()
    fused.decode_attention(*randn(3, 1, 2, 1, 8), *randn(2, 1, 2, 6, 8), target[3])
    cached = *randn(3, 1, 2, 1, 8), *randn(2, 1, 2, 6, 8), target[3]
    torch.ops.tritops.traced_decode_attention(*cached, None, None, 1.0, None, None)
    test_paged_cache.call_every_op()
    test_spans.call_every_op()
    test_varlen_attention.call_every_op()
    row, added, bias = randn(3, 1, 8).half()
    torch.ops.tritops.row_linear(row, [randn(8, 8).half()], [bias[0]], added, None)
    earlier = None
    for first in (0, 4):
        _, earlier, _ = torch.ops.tritops.cross_entropy_slice(randn(6, 4), target, earlier, first, 8, -100, 0.0, 1)
    own, z, per_row = torch.ops.tritops, randn(6, 8), randn(6)
    *_, summary = own.log_probs_slice(z, target, None, 0, 8, -100, 1.0, 0.0)
    own.log_probs_backward(per_row, None, None, z, target, summary, 0, 8, -100, 1.0, 0.0)
    operands, rules = (z, randn(6, 8), summary, summary.clone()), (0.5, 1.0, 0.0, 1.0, 0.0)
    own.divergence_backward(per_row, None, *operands, own.divergence(*operands, *rules)[1], *rules)
    flag_gems.fused_add_rms_norm(randn(6, 8), randn(6, 8), (8,), randn(8))
    optim.clip_grad_norm_([x, head], 0.1)
    half = randn(9, dtype=torch.bfloat16).requires_grad_()
    half.grad = torch.ones_like(half)
    optim.AdamW([x, half], amsgrad=True, max_grad_norm=0.1, master_weights=True).step()
    optim.SGD([x, half], lr=0.1, momentum=0.9, max_grad_norm=0.1, master_weights=True).step()
    for kind in optim.Adagrad, optim.RMSprop, optim.Lamb, optim.NovoGrad, optim.Lion:
        kind([half], master_weights=True, moment_dtype=torch.int8).step()
    Muon([head], ns_steps=1, max_grad_norm=0.1).step()
    AveragedModel(model := torch.nn.ParameterList([half])).update_parameters(model)
    flag, lists = torch.zeros(1, dtype=torch.int32, device=DEVICE), [[randn(5).abs()] for _ in range(4)]
    apex.multi_tensor_scale(0, flag, lists[:2], 2.0)
    apex.multi_tensor_l2norm(0, flag, lists[:1], True)
    apex.multi_tensor_adam(0, flag, lists, 0.1, 0.9, 0.99, 1e-8, 1, 1, True, 0.1)
    apex.multi_tensor_sgd(0, flag, lists[:3], 0.1, 0.9, 0.0, 0.1, False, False, False, 2.0)


def test_every_op_declares_its_writes():
    calls = [smallest_call(name) for name in sorted({op.name for op in selection.aten_ops()})]
    own = {op.name for op in selection.custom_ops()}
    with fused_by_us(), Oracle(own, lambda overload, arguments: calls.append((overload, replicate(arguments)))):
        call_every_own_op()
    calls += [(overload, (args, {})) for overload, *args in fused_graph_calls(None)]  # `fuse` runs under no mode.
    calls += [(overload, (args, {})) for overload, *args in compat_calls.large_calls(compat_calls.filled)]
    calls += [(overload, (args, {})) for overload, *args in serving_calls()]
    tritops.reset_stats()
    found = collections.defaultdict(set)
    for overload, arguments in calls:
        for name in undeclared_writes(OPS[overload.name()], overload, arguments):
            found[overload.name()].add(name)
    assert not found
    assert {name for name, record in tritops.stats().items() if record.served} >= {op.name for op in OPS.values()}


def test_an_undeclared_write_is_found():
    overload, arguments = smallest_call("native_batch_norm")
    silent = dataclasses.replace(OPS[overload.name()], writes=())
    assert undeclared_writes(silent, overload, arguments) == ["running_mean", "running_var"]


@pytest.mark.parametrize("name", ["native_batch_norm", pytest.param("cudnn_batch_norm", marks=pytest.mark.gpu)])
def test_a_lazy_clone_of_running_statistics_stays_as_it_was(name, executor):
    x, running = randn(4, 3, 5, 5) + 2, [torch.zeros(3, device=DEVICE), torch.ones(3, device=DEVICE)]
    clones = [torch._lazy_clone(vector) for vector in running]
    with served(name):
        getattr(torch, name)(x, randn(3), randn(3), *running, True, 1.0, 1e-5)
    torch.testing.assert_close(running, [x.mean((0, 2, 3)), x.var((0, 2, 3))])
    assert [clone.tolist() for clone in clones] == [[0] * 3, [1] * 3]
