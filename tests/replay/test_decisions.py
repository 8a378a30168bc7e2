"""What is captured and what is not, and how a program goes on when a capture fails or memory runs out."""

import gc
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tritops
from tests.replay import stand_in
from tests.replay.twins import WIDTH, Block, Stack, Twins, batch, train
from tests.support import DEVICE, ON_GPU, examples, finish, start
from tritops.fusion.programs import graph, replay, steps
from tritops.fusion.programs.graph import Graph
from tritops.runtime.graphs import policy, pool, trial
from tritops.runtime.graphs.policy import Policy


def captures(signatures):
    """The positions at which a call that is bound by the host would be captured."""
    rules, found = Policy(), []
    for position, signature in enumerate(signatures):
        if rules.dismissal(signature):
            continue
        entry = rules.count(signature, signature)
        if not entry.graph and not rules.objection(entry):
            entry.graph = object()
            found.append(position)
        entry.is_host_bound = True
    return found


def test_a_steady_shape_is_captured_at_its_third_call():
    assert captures([0] * 100) == [2]
    assert captures([0, 1] * 50) == [4, 5]


def test_shapes_that_seldom_repeat_are_not_captured():
    assert not captures(random.Random(0).choices(range(500), k=2000))


def test_batches_that_are_sorted_by_length_are_captured_only_at_first():
    assert len(captures(length for length in range(500) for _ in range(4))) <= 4


def test_frequent_shapes_keep_their_graphs_when_more_come_than_fit():
    assert len(captures(random.Random(0).choices(range(100), k=20_000))) == policy.MAX_GRAPHS


def test_graphs_that_have_gone_unused_make_room():
    first, second = (random.Random(0).choices(range(start, start + 32), k=3000) for start in (0, 100))
    assert len(captures(first + second)) == 64


def test_a_rare_shape_is_captured_at_its_sixteenth_call():
    assert captures([0] * 100 + [1] * 20) == [2, 115]


@pytest.mark.parametrize("cause", ["new shapes", "a busy device", "no gain"])
def test_calls_that_will_get_no_graph_seldom_pay_for_a_signature(cause):
    rules, counted = Policy(), 0
    for shapes in range(1000) if cause == "new shapes" else [0] * 1000:
        if not rules.dismissal(shapes):
            entry, counted = rules.count(shapes, shapes), counted + 1
            entry.is_host_bound, entry.refusal = cause != "a busy device", policy.NO_GAIN * (cause == "no gain")
    assert 0 < counted < 70


def test_a_device_that_stops_being_busy_is_soon_noticed(device):
    device.is_idle = False
    twins = Twins(Stack(Block())).run(lambda model: model(batch()), 24)
    device.is_idle = True
    assert not twins.graphs and twins.run(lambda model: model(batch()), 5).graphs


def test_nothing_is_captured_while_the_device_is_busy(device):
    device.is_idle = False
    twins = Twins().run(train, 5)
    assert not twins.graphs and policy.DEVICE_IS_BUSY in twins.report
    device.is_idle = True
    assert twins.settle().graphs == 4


def test_a_graph_that_is_no_faster_is_dropped_for_good(device):
    assert Twins().run(train, 10).graphs == 4
    device.replay_ms = 1e6
    twins = Twins().run(train, 10)
    assert (twins.graphs, twins.replayed) == (0, 4 * trial.REPLAYS) and policy.NO_GAIN in twins.report


def test_a_pass_whose_copies_would_outlast_its_launches_is_not_captured(monkeypatch):
    monkeypatch.setattr(policy, "COPIED_PER_SECOND", 1)
    twins = Twins().run(train, 5)
    assert not twins.graphs and policy.TOO_LARGE in twins.report


class Branching(Block):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -x


class Counting(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class Small(nn.Linear):
    def forward(self, x):
        return torch.tanh(super().forward(x)) * x


@pytest.mark.parametrize(
    "block, reason",
    [
        (Branching, "it depends on the values in a tensor"),
        (Counting, "it changes the attribute calls"),
        (lambda: Small(WIDTH, WIDTH), "too few kernels"),
    ],
    ids=["branch", "side effect", "small"],
)
def test_a_block_that_cannot_be_replayed_says_why(block, reason):
    twins = Twins(Stack(block())).run(lambda model: model(batch()), 5)
    assert not twins.graphs and reason in twins.report


def test_another_librarys_op_is_not_captured():
    seen = []

    @torch.library.custom_op("replay_test::note", mutates_args=())
    def note(x: torch.Tensor) -> torch.Tensor:
        seen.append(x.shape)
        return x.clone()

    note.register_fake(torch.empty_like)

    class Noting(Block):
        def forward(self, x):
            return super().forward(torch.ops.replay_test.note(x))

    with torch.no_grad():
        twins = Twins(Stack(Noting())).run(lambda model: model(batch()), 5)
    assert len(seen) == 10 and "may have a side effect" in twins.report


def test_a_misaligned_argument_is_not_replayed():
    twins = Twins(Stack(Block())).settle()
    twins.run(lambda model: model(torch.randn(4 * WIDTH + 1, device=DEVICE)[1:].view(4, WIDTH).requires_grad_()))
    assert "misaligned" in twins.report


def test_a_conjugate_view_is_never_copied_as_its_memory():
    class Correlating(Block):
        def forward(self, x):
            return torch.fft.irfft(torch.fft.rfft(super().forward(x)) * torch.fft.rfft(x).conj())

    assert "conjugate view" in Twins(Stack(Correlating())).run(train, 5).report


@pytest.mark.gpu
def test_a_number_in_a_tensor_on_the_host_is_not_frozen():
    class Tempered(Block):
        def __init__(self):
            super().__init__()
            self.temperature = torch.tensor(1.0)

        def forward(self, x):
            return super().forward(x) * self.temperature

    twins = Twins(Stack(Tempered())).run(lambda model: (train(model), model.blocks[0].temperature.mul_(0.5).item()), 5)
    assert replay.ON_ANOTHER_DEVICE in twins.report


@examples(20)
@given(
    st.sampled_from([torch.bool, torch.bfloat16, torch.uint64, torch.uint16, torch.complex128, torch.float8_e5m2]),
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), max_size=3),
)
def test_a_graph_copies_any_dtype_and_layout(dtype, dims):
    def new():
        memory = torch.randint(2, (64 * dtype.itemsize,), dtype=torch.uint8, device=DEVICE).view(dtype)
        return memory.as_strided([size for size, _ in dims], [stride for _, stride in dims])

    shared = pool.Pool.current(new().device)
    first = Graph(shared, lambda given: [*given, None, *given, given[0].detach(), None, given[0].detach()], [new()], 3)
    second = Graph(shared, list, [new(), new()])
    y, nothing, again, pack = first([x := new()], True)
    first([new()])
    saved, gap, _ = first.packing.unpack(pack)
    assert nothing is gap is None and again is y
    for each in y, saved, *second([pack]), first([x])[-1]:
        assert (each.dtype, each.shape, each.stride()) == (dtype, x.shape, x.stride())
        assert each.cpu().tolist() == x.cpu().tolist()


def test_a_copy_that_the_device_lacks_fails_the_capture(monkeypatch):
    monkeypatch.setattr(graph, "_copy", raiser(NotImplementedError))
    twins = Twins().run(train, 5)
    assert not twins.graphs and "capturing it raised NotImplementedError" in twins.report


def test_a_device_without_graphs_says_so(monkeypatch):
    monkeypatch.setattr(replay, "graph_class", lambda device: None)
    assert replay.NO_GRAPHS in Twins().run(train).report


def test_graphs_stay_within_the_budget(monkeypatch):
    monkeypatch.setattr(pool, "MIN_BUDGET", 100)
    monkeypatch.setattr(pool, "BUDGET_SHARE", 0)
    twins = Twins().run(train, 5)
    assert not twins.graphs and replay.OVER_BUDGET in twins.report


def test_a_full_pool_still_takes_later_layers_but_no_new_shape(monkeypatch):
    monkeypatch.setattr(pool.Pool, "size", property(lambda self: len(self._graphs) << 50, lambda *_: None), False)
    monkeypatch.setattr(pool, "_pools", type(pool._pools)())
    with torch.no_grad():
        twins = Twins().run(lambda model: (model(batch()), model(batch(7))), 5)
    assert twins.graphs == 2 and replay.OVER_BUDGET in twins.report


def during_capture(monkeypatch, action):
    def run(self, *arguments, original=steps.Steps.run):
        results = original(self, *arguments)
        if torch.get_device_module(DEVICE).is_current_stream_capturing():
            action(results[0])
        return results

    monkeypatch.setattr(steps.Steps, "run", run)


def raiser(kind):
    def action(*_):
        raise kind("no good")

    return action


@pytest.mark.parametrize(
    "action, reason",
    [
        (lambda x: x.sum().item(), "such as waiting for the device"),
        (raiser(ValueError), "capturing it raised ValueError: no good"),
    ],
    ids=["sync", "error"],
)
def test_a_failed_capture_leaves_the_program_running_and_other_graphs_working(monkeypatch, action, reason):
    earlier, twins = Twins().settle(), Twins()
    with monkeypatch.context() as patching:
        during_capture(patching, action)
        twins.run(train, 5)
    assert not twins.graphs and reason in twins.report
    earlier.settle()
    Twins().settle()


def test_ctrl_c_during_a_capture_reaches_the_program(monkeypatch):
    model = Twins().run(train, 2).replaying
    with monkeypatch.context() as patching, pytest.raises(KeyboardInterrupt):
        during_capture(patching, raiser(KeyboardInterrupt))
        train(model)
    assert not torch.get_device_module(DEVICE).is_current_stream_capturing()
    Twins().settle()


@pytest.mark.parametrize("where", ["capture", "replay"])
def test_out_of_memory_drops_every_graph_and_goes_on(monkeypatch, where):
    earlier, twins = Twins().settle(), Twins()
    monkeypatch.setattr(Graph, "__init__" if where == "capture" else "__call__", raiser(torch.OutOfMemoryError))
    twins.run(train, 5)
    assert not twins.graphs and not earlier.graphs
    assert replay.OUT_OF_MEMORY in twins.report and replay.OUT_OF_MEMORY in earlier.run(train).report


def test_a_graph_that_runs_out_of_memory_after_its_launch_does_not_draw_again(monkeypatch):
    twins, copies = Twins().settle(), [graph._copy, raiser(torch.OutOfMemoryError)]
    monkeypatch.setattr(graph, "_copy", lambda *lists: copies.pop(0)(*lists))
    with pytest.raises(torch.OutOfMemoryError):
        train(twins.replaying)
    assert not twins.run(train).graphs


def test_the_allocators_cache_is_emptied_once_for_a_model(monkeypatch):
    calls = []
    monkeypatch.setattr(pool.Pool, "release_cached_memory", lambda self: calls.append(self))
    Twins().settle().settle(lambda model: train(model, 6))
    assert len(calls) == 1


def test_a_pass_that_runs_out_of_memory_tries_again_without_the_graphs(monkeypatch):
    twins, errors = Twins().settle(), [torch.OutOfMemoryError()]

    def run(self, *arguments, original=steps.Steps.run):
        if errors:
            raise errors.pop()
        return original(self, *arguments)

    monkeypatch.setattr(steps.Steps, "run", run)
    assert not twins.run(lambda model: model.eval()(batch())).graphs


def test_unpatch_frees_the_graphs_even_before_a_backward_pass():
    gc.collect()
    before, twins = stand_in.live_graphs(), Twins().settle()
    assert pool._pools
    results = [model.eval()(torch.ones(4, WIDTH, device=DEVICE)) for model in (twins.replaying, twins.plain)]
    tritops.unpatch(twins.replaying)
    assert not pool._pools and stand_in.live_graphs() == before
    models = twins.replaying, twins.plain
    first, second = (torch.autograd.grad(y.sum(), [*model.parameters()]) for y, model in zip(results, models))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_replay_takes_only_a_bool():
    with pytest.raises(TypeError, match="replay must be True or False, not 'yes'"):
        tritops.patch(Block(), replay="yes")


@pytest.mark.gpu
def test_a_users_memory_pool_never_holds_a_graph():
    twins = Twins()
    with torch.no_grad(), torch.cuda.use_mem_pool(theirs := torch.cuda.MemPool()):
        twins.run(lambda model: model(batch()), 5)
        bystanders = [torch.ones(4, 16, device=DEVICE) for _ in range(64)]
        twins.run(lambda model: model(batch()))
    assert all(x.eq(1).all() for x in bystanders)
    del twins, bystanders, theirs


@pytest.mark.parametrize("flags", [["--patch", "--replay"], ["--replay", "--verify"]], ids=" ".join)
def test_run_replays_each_model_unless_it_verifies(tmp_path, flags):
    (script := tmp_path / "train.py").write_text(
        "import pytest, tritops\n"
        "from tests.replay import stand_in, twins\n"
        "stand_in.install(pytest.MonkeyPatch())\n"
        "model = twins.Stack().to(twins.DEVICE)\n"
        "for _ in range(4): twins.train(model)\n"
        "tritops.explain(model)\n"
    )
    backend = [] if ON_GPU else ["--backend", "interpreter"]
    output = finish(start("-m", "tritops", "run", *backend, "--include", "addmm", *flags, script, PYTHONPATH="."))
    assert (replay.OBSERVED if "--verify" in flags else "4 passes replayed, with 4 graphs") in output
