"""Whatever a program does with a replayed model, it gets the bits that it gets without replay."""

import copy
import functools
import gc
import pickle
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import tritops
from tests.fusion.comparing import explained
from tests.patching import tiny_models
from tests.replay.twins import WIDTH, Block, Stack, Twins, batch, gradients, train
from tests.support import DEVICE, examples, on


def two_forwards(model):
    model.zero_grad()
    first, second = model(batch()), model(batch())
    (first * second).sum().backward()
    return first, second, gradients(model)


def backwards_out_of_order(model):
    model.zero_grad()
    losses = [model(batch()).square().sum() for _ in range(2)]
    for loss in losses:
        loss.backward()
    return losses, gradients(model)


def accumulate(model):
    model(batch()).square().sum().backward()
    return gradients(model)


def retain_graph(model):
    model.zero_grad()
    y = model(batch())
    y.sum().backward(retain_graph=True)
    model(batch())
    y.square().sum().backward()
    return gradients(model)


def evaluate(model, mode=torch.no_grad):
    with mode():
        y = model.eval()(batch())
    model.train()
    return y


def second_derivative(model):
    model.zero_grad()
    (slope,) = torch.autograd.grad(model(x := batch()).square().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return gradients(model)


def checkpointed(model, reentrant=False):
    call, model.call = model.call, functools.partial(checkpoint, use_reentrant=reentrant)
    results = train(model)
    model.call = call
    return results


def offloaded(model):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone() if x.shape[0] == 4 else x, lambda x: x):
        return train(model)


def autocast(model):
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(batch()).square().sum()
    return torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])


def strided(model):
    x = torch.randn(WIDTH, 8, device=DEVICE, requires_grad=True)
    return torch.autograd.grad(model(x.t()[::2]).sum(), x)


def scaled_step(model):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler(DEVICE, 16.0)
    optimizer.zero_grad()
    scaler.scale(model(batch()).square().mean()).backward()
    scaler.step(optimizer)
    return [each.detach().clone() for each in model.parameters()]


def keep_gradients(model):
    train(model)
    return [each.grad for each in model.parameters()]


PROGRAMS = {
    "train": train,
    "two forwards": two_forwards,
    "backwards out of order": backwards_out_of_order,
    "accumulate": accumulate,
    "retain_graph": retain_graph,
    "evaluate": evaluate,
    "inference mode": functools.partial(evaluate, mode=torch.inference_mode),
    "second derivative": second_derivative,
    "checkpoint": checkpointed,
    "reentrant checkpoint": functools.partial(checkpointed, reentrant=True),
    "saved tensor hooks": offloaded,
    "autocast": autocast,
    "strided": strided,
    "GradScaler": scaled_step,
    "gradients that are kept": keep_gradients,
}


def load_weights(model, assign=False):
    model.load_state_dict({name: torch.randn_like(x) / 3 for name, x in model.state_dict().items()}, assign=assign)


def move_weights(model):
    model.double().float()


def swap_data(model):
    weight = model.blocks[0].up.weight
    weight.data = torch.randn(WIDTH, 16, device=DEVICE).t() if weight.is_contiguous() else weight.data.contiguous()


def replace_buffer(model):
    model.blocks[1].shift = torch.randn(WIDTH, device=DEVICE)


def set_attribute(model):
    model.blocks[0].scale = 0.25 if model.blocks[0].scale == 0.5 else 0.5


def freeze(model):
    model.blocks[0].gate.requires_grad_(not model.blocks[0].gate.weight.requires_grad)


def toggle_hook(model):
    if hook := vars(model).pop("hook", None):
        hook.remove()
    else:
        model.hook = model.blocks[1].down.register_forward_hook(lambda module, args, y: -y)


def toggle_dropout(model):
    model.blocks[1].dropout.p = 0.25 - model.blocks[1].dropout.p


CHANGES = {
    "load": load_weights,
    "load by assignment": functools.partial(load_weights, assign=True),
    "move": move_weights,
    "swap data": swap_data,
    "replace a buffer": replace_buffer,
    "set an attribute": set_attribute,
    "freeze": freeze,
    "hook": toggle_hook,
    "dropout": toggle_dropout,
    "another argument": functools.partial(train, gain=2.0),
    "another shape": functools.partial(train, rows=6),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_is_replayed_with_the_same_bits(program):
    Twins().settle(PROGRAMS[program])


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change):
    Twins().settle().run(CHANGES[change]).run(train, 2)


@examples(3)
@given(st.randoms(use_true_random=True))
def test_a_random_walk_finds_no_difference(random):
    twins = Twins().settle()
    programs = [program for name, program in PROGRAMS.items() if name != "gradients that are kept"]
    for _ in range(6):
        twins.run(random.choice([*CHANGES.values()])).run(random.choice(programs), random.randint(1, 4))


def test_each_replay_draws_a_new_mask():
    model, x = Twins().settle().replaying, batch()
    assert not torch.equal(model(x), model(x))


def test_a_replay_saves_one_tensor_for_all_that_it_makes_and_copies_on_our_kernels():
    twins = Twins().settle()
    tritops.reset_stats()
    replayed, plain = twins.replaying(batch()), twins.plain(batch())
    assert len(replayed.grad_fn.saved_tensors) <= len(plain.grad_fn.saved_tensors) - 2
    assert (tritops.stats()["copy_spans"].served, tritops.stats()["copy_spans"].handed_back) == (4, 0)


def test_a_pack_serves_a_backward_pass_that_has_no_graph():
    Twins().settle(lambda model: model(batch())).run(train).run(second_derivative)


def test_a_graph_serves_with_and_without_a_checkpoint():
    twins = Twins().settle()
    before = twins.replayed
    assert twins.run(checkpointed).replayed == before + 6 and twins.graphs == 4


def test_a_block_may_be_used_twice():
    Twins(Stack(*[Block()] * 2)).settle()


def test_a_write_to_a_saved_tensor_is_still_noticed():
    model = Twins().settle().replaying
    y = model(batch())
    with torch.no_grad():
        model.blocks[0].up.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_write_to_a_saved_result_is_still_noticed():
    class Scanning(Block):
        def forward(self, x):
            return super().forward(x).logcumsumexp(1)

    y = Twins(Stack(Scanning())).settle(lambda model: model(batch())).replaying(batch())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.mul_(2).sum().backward()


def test_hooks_on_parameters_see_each_gradient():
    def program(model):
        seen = []
        hooks = [x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad)) for x in model.parameters()]
        train(model)
        for hook in hooks:
            hook.remove()
        assert len(seen) == len(hooks)
        return seen

    Twins().settle(program)


def test_a_graph_from_inference_mode_serves_outside_it():
    twins = Twins().settle(PROGRAMS["inference mode"])
    before = twins.replayed
    assert not evaluate(twins.replaying).is_inference() and twins.replayed > before
    twins.run(evaluate).settle()


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_keeps_its_statistics(training):
    blocks = [nn.Sequential(Block(), nn.BatchNorm1d(WIDTH).train(training)) for _ in range(2)]
    Twins(Stack(*blocks)).settle(lambda model: (train(model), [x.clone() for x in model.buffers()]))


def test_enable_and_disable_end_a_graphs_use():
    twins = Twins().settle()
    before = twins.replayed
    with on(["native_dropout_backward", "addmm"]):
        twins.run(train)
        assert twins.replayed == before and tritops.stats()["addmm"].served
    with on([]):
        assert twins.run(train).replayed > before


def test_a_flag_of_pytorchs_ends_a_graphs_use():
    twins = Twins().settle()
    before = twins.replayed
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert twins.run(train).replayed == before
    finally:
        torch.use_deterministic_algorithms(False)


def test_deterministic_algorithms_fill_no_argument_of_a_graph():
    """They make `torch.empty` write NaN, which a graph would do again after its arguments have been copied in."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        Twins().settle()
        assert torch.utils.deterministic.fill_uninitialized_memory
    finally:
        torch.use_deterministic_algorithms(False)


def test_threads_may_share_a_model():
    twins, inputs, results = Twins().settle(evaluate), [batch() for _ in range(8)], {}
    before = twins.replayed

    def serve(start):
        with torch.no_grad():
            results.update({k: twins.replaying(inputs[k]) for k in range(start, len(inputs), 2)})

    twins.replaying.eval()
    threads = [threading.Thread(target=serve, args=(start,)) for start in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert twins.replayed == before + 2 * len(inputs)
    with torch.no_grad():
        assert all(torch.equal(results[k], twins.plain.eval()(x)) for k, x in enumerate(inputs))


def test_a_deep_copy_has_graphs_of_its_own_and_a_pickle_has_none():
    twins = Twins().settle()
    assert type(pickle.loads(pickle.dumps(twins.replaying)).blocks[0]) is Block
    twins.replaying = copy.deepcopy(twins.replaying)
    assert not twins.graphs
    twins.run(load_weights).settle()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_transformer_is_replayed(family, dtype):
    Twins(tiny_models.tiny(family).to(dtype)).settle(tiny_models.step)


def test_lora_is_replayed_and_can_be_switched_off():
    import peft

    config = peft.LoraConfig(r=2, lora_dropout=0.2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    twins = Twins(peft.get_peft_model(tiny_models.tiny(), config)).settle(tiny_models.step)

    def without_adapter(model):
        with model.disable_adapter():
            return model(**tiny_models.batch()).loss

    twins.run(without_adapter).run(tiny_models.step)


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    gc.collect()  # Freeing DDP after its group can deadlock.
    torch.distributed.destroy_process_group()


def test_ddp_reduces_the_replayed_gradients(process_group):
    twins, reductions = Twins(), []
    wrapped = {model: nn.parallel.DistributedDataParallel(model) for model in (twins.plain, twins.replaying)}

    def halve(_, bucket):
        reductions.append(bucket.index())
        (future := torch.futures.Future()).set_result(bucket.buffer() / 2)
        return future

    for each in wrapped.values():
        each.register_comm_hook(None, halve)
    twins.settle(lambda model: train(wrapped[model]))
    assert len(reductions) == 8


@pytest.mark.parametrize("reshard", [False, True])
def test_fsdp2_is_right_wherever_it_gathers_its_weights(process_group, reshard):
    from torch.distributed.fsdp import fully_shard

    twins, mesh = Twins(), torch.distributed.init_device_mesh(DEVICE, (1,))
    for model in twins.plain, twins.replaying:
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=reshard)

    def program(model):
        y, grad, shards = train(model)
        with torch.no_grad():
            for weight, shard in zip(model.parameters(), shards):
                weight -= shard / 100
        return y, grad, [shard.to_local() for shard in shards]

    assert "12 calls fused" in twins.run(program, 6).report


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("program", [train, checkpointed])
def test_each_of_pytorchs_attention_kernels(backend, dropout, program):
    class Attending(Block):
        def __init__(self):
            super().__init__()
            self.heads, self.out = nn.Linear(WIDTH, 3 * 64), nn.Linear(64, WIDTH)

        def forward(self, x):
            q, k, v = self.heads(x).bfloat16()[None, None].chunk(3, -1)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout)
            return super().forward(x + self.out(mixed[0, 0].float()))

    twins = Twins(Stack(Attending(), Attending()))
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
        if backend == "EFFICIENT_ATTENTION" and dropout and not torch.version.hip:
            assert "on another device" in twins.run(program, 5).report
        else:
            twins.settle(program)


@pytest.mark.gpu
def test_a_second_stream_has_graphs_of_its_own():
    twins, stream = Twins().settle(evaluate), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert twins.settle(evaluate).graphs == 4
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_users_own_capture_takes_the_steps_themselves():
    twins, x, graph = Twins().settle(evaluate), batch(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            y = twins.replaying.eval()(x)
        graph.replay()
        assert torch.equal(y, twins.plain.eval()(x))
    assert "part of another graph" in str(explained(twins.replaying))
