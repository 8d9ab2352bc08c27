"""`compile(True)`: what is compiled, how often, and that the result is still a plain loop's."""

import copy
import json
import pickle
import sys
import textwrap

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from paralleltrain import ParallelTrainError, TrainingMode, WorkerError
from paralleltrain.compat import inductor
from paralleltrain.compat.compiled import eagerly
from paralleltrain.job.compiling import compiler
from tests.support import ROOT
from tests.support.counted_graphs import CountedGraphs
from tests.support.processes import run_python
from tests.synchronous.cases import Case, assert_same, labelled, network, some_ignored, step_with


@pytest.fixture
def graphs(tmp_path, monkeypatch):
    monkeypatch.setattr(inductor, "build_kernels", counted := CountedGraphs(tmp_path / "graphs"))
    compiler._compiled_call.cache_clear()
    return counted


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, inputs):
        return inputs + self.linear(inputs).tanh()


class Stack(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 4)
        self.blocks = nn.Sequential(Block(), *middle, Block(), Block())

    def forward(self, inputs):
        return self.last(self.blocks(self.first(inputs)))


class OwnLoss(nn.Module):
    """Its loss is a mean over some labels, which only the autograd graph can tell."""

    def __init__(self):
        super().__init__()
        self.body = network()

    def forward(self, inputs, targets):
        return functional.cross_entropy(self.body(inputs), targets, ignore_index=0)


class Checkpointed(Stack):
    def forward(self, inputs):
        return self.last(checkpoint(self.blocks, self.first(inputs), use_reentrant=False))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 4)

    def forward(self, inputs):
        return self.lstm(inputs[None])[0][0]


def cross_entropy(model, inputs, labels):
    return functional.cross_entropy(model(inputs), labels)


def with_gradient_penalty(model, inputs, labels):
    output = model(inputs := inputs.clone().requires_grad_())
    (slopes,) = torch.autograd.grad(output.sum(), inputs, create_graph=True)
    return functional.cross_entropy(output, labels) + slopes.square().mean()


def test_one_graph_serves_every_fit_and_the_model_stays_as_it_was(here, graphs):
    case = Case(batch=some_ignored, count=labelled, accumulate=2, sizes=(13,) * 7 + (5,))
    model, options, batches = case.made(4)
    plain, plain_options, _ = case.made(4)
    for each, settings in ((model, options | {"compile": True}), (plain, plain_options)):
        wrapper = here(each, **settings)
        wrapper.fit(batches, epochs=2, validation=batches[:2])
        wrapper.fit(batches)
    assert graphs.counts("made") == [1]
    assert graphs.counts("run") == [3 * 7 - 2]  # Not the first step, small batches or validation.
    assert_same(model, plain)
    model.load_state_dict(plain.state_dict())
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [list(vars(m)) for m in each.modules()] == [list(vars(m)) for m in plain.modules()]
        assert not any(map(vars, each.parameters()))
    assert torch._dynamo.config.skip_nnmodule_hook_guards


@pytest.mark.parametrize("model", [Stack, Checkpointed])
def test_repeated_blocks_share_a_graph(here, graphs, model):
    case = Case(model, sizes=(12,))
    model, options, batches = case.made(4)
    here(model, **options, compile=True).fit(batches)
    assert graphs.counts("made") == [1]
    assert graphs.counts("run")[0] >= 3 * 3
    assert_same(model, case.plain_loop(4)[0])


@pytest.mark.parametrize(("start", "made"), [((), 1), ((12, 12, 12), 2)])
def test_varying_shapes_cost_one_graph(here, graphs, start, made):
    case = Case(sizes=(*start, *range(2, 20), 1))
    model, options, batches = case.made(len(case.sizes))
    here(model, **options, compile=True).fit(batches)
    assert graphs.counts("made") == [made]
    assert graphs.counts("run")[0] >= 8
    assert not any(vars(inputs) for inputs, _ in batches)
    assert_same(model, case.plain_loop(len(batches))[0])


@pytest.mark.parametrize("workers", [None, 2])
def test_a_models_own_loss_keeps_its_denominator(synchronous, here, graphs, workers):
    models = []
    for compiles in (True, False):
        model, _, batches = Case(OwnLoss, sizes=(12,)).made(8)
        model.graphs = graphs
        build = synchronous if workers and compiles else here
        wrapper = build(model, loss=None, accumulate=2, compile=compiles, fresh=True)
        assert wrapper.fit(batches).fallback is None
        models.append(model)
    assert graphs.counts("made") == [1] * (workers or 1)
    assert_same(*models)


@pytest.mark.parametrize("step", [None, step_with(cross_entropy)])
def test_batch_norm_spans_the_parts_between_compiled_blocks(synchronous, graphs, step):
    case = Case(lambda: Stack(nn.BatchNorm1d(8)), train_step=step, sizes=(12,))
    model, options, batches = case.made(5)
    model.graphs = graphs
    assert synchronous(model, **options, compile=True, fresh=True).fit(batches).fallback is None
    assert graphs.counts("made") == [1, 1]
    assert_same(model, case.plain_loop(5)[0])


@pytest.mark.parametrize("mode", [TrainingMode.AVERAGING, TrainingMode.SHARED_GRADIENTS])
def test_the_other_modes_compile_on_each_worker(build, graphs, mode):
    models = []
    for compiles in (True, False):
        model, options, batches = Case(sizes=(12,)).made(8)
        model.graphs = graphs
        build(model, **options, training_mode=mode, compile=compiles, fresh=True).fit(batches)
        models.append(model)
    assert (graphs.counts("made"), graphs.counts("run")) == ([1, 1], [3, 3])
    assert_same(*models)


@pytest.mark.parametrize(
    "case", [Case(Recurrent), Case(train_step=step_with(with_gradient_penalty))]
)
def test_what_cannot_be_compiled_trains_eagerly_with_a_warning(here, graphs, caplog, case):
    model, options, batches = case.made(3)
    here(model, **options, compile=True).fit(batches)
    assert caplog.text.count("has found nothing to compile") == 1
    assert graphs.counts("made") == []
    assert_same(model, case.plain_loop(3)[0])


def test_changes_between_fits_reach_the_graphs(here, graphs):
    models = []
    for compiles in (True, False):
        model, options, batches = Case(Stack, sizes=(12,)).made(3)
        wrapper = here(model, **options, compile=compiles)
        wrapper.fit(batches)
        model.blocks[1].linear.register_forward_hook(lambda _, __, output: output / 2)
        wrapper.fit(batches)
        model.blocks[0] = nn.Identity()
        model.blocks[2].compile(backend="eager")
        model.blocks[0].kept = nn.ParameterList(wrapper.optimizer.param_groups[0]["params"])
        wrapper.fit(batches)
        assert model.blocks[2]._compiled_call_impl is not None
        models.append(model)
    assert_same(*models)


def test_a_missing_compiler_is_named_by_build(here, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ParallelTrainError, match=r"C\+\+ compiler.*no-such-compiler.*Install"):
        here(network(), compile=True)


def test_a_failure_of_the_compiler_names_the_setting_and_keeps_the_work(here, graphs, monkeypatch):
    monkeypatch.setattr(inductor, "build_kernels", lambda *_: 1 / 0)
    case = Case(sizes=(12,))
    model, options, batches = case.made(3)
    with pytest.raises(WorkerError, match=r"compile\(True\) has failed, so leave it off"):
        here(model, **options, compile=True).fit(batches)
    assert_same(model, case.plain_loop(1)[0])


SCRIPT = """
    import copy, json, sys
    import torch
    from torch import nn
    from torch.nn import functional
    from paralleltrain import ParallelWrapper
    from tests.support.counted_graphs import CountedGraphs

    SCALE = 1.0

    def activation(inputs):
        return functional.gelu(inputs) * SCALE

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 4)

        def forward(self, inputs):
            hidden = activation(self.first(inputs))
            {between}
            return self.last(hidden)

    def fit(epochs):
        assert wrapper.fit(batches, epochs=epochs, validation=batches[:1]).fallback is None
        optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
        for inputs, labels in batches * epochs:
            optimizer.zero_grad()
            functional.cross_entropy(plain(inputs), labels).backward()
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
        made.append(graphs.counts("made"))

    model, graphs, made = Net().double(), CountedGraphs(sys.argv[1]), []
    plain = copy.deepcopy(model)
    batches = [(torch.randn(12, 6).double(), torch.randint(4, (12,))) for _ in range(3)]
    builder = ParallelWrapper.Builder(model).compile(True).loss(functional.cross_entropy)
    builder.optimizer(torch.optim.SGD(model.parameters(), lr=0.1)).progress(False)
"""


def run_script(folder, rest, between=""):
    text = f"import sys; sys.path.insert(0, {str(ROOT)!r})" + textwrap.dedent(SCRIPT + rest)
    (folder / "script.py").write_text(text.replace("{between}", between))
    return json.loads(run_python(str(folder / "script.py"), str(folder / "graphs")))


REBUILT = """
    model.graphs = graphs
    with builder.workers(2).build() as wrapper:
        fit(2)
        model.note = ["This makes the workers build new replicas."]
        fit(1)
        SCALE = 2.0
        fit(1)
    print(json.dumps(made))
"""


@pytest.mark.slow
def test_a_scripts_model_is_compiled_again_only_if_its_globals_change(tmp_path):
    assert run_script(tmp_path, REBUILT) == [[1, 1], [1, 1], [2, 2]]


@pytest.mark.slow
def test_graphs_after_a_break_never_read_an_old_replicas_globals(tmp_path):
    between = "torch._dynamo.graph_break(); hidden = hidden * SCALE"
    assert run_script(tmp_path, REBUILT, between)[0] == [2, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="It needs g++.")
def test_inductor_gives_a_plain_loops_result(tmp_path):
    rest = """
    with builder.build() as wrapper:
        fit(2)
    counters = torch._dynamo.utils.counters
    print(json.dumps([counters["stats"]["unique_graphs"], bool(counters["inductor"])]))
    """
    assert run_script(tmp_path, rest) == [1, True]


def test_eager_steps_of_two_threads_leave_the_compiler_on():
    graphs = []
    doubled = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(1) or graph)
    first, second = eagerly(), eagerly()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    doubled(torch.ones(2))
    assert not graphs
    second.__exit__(None, None, None)
    doubled(torch.ones(2))
    assert graphs == [1]
