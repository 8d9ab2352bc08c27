"""ParallelInference's BATCHED mode: what it joins, how it splits, and when it must not."""

import contextlib
import dataclasses
import traceback
from collections import UserDict
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.support.helpers import assert_close, assert_identical, network
from tests.support.serving import Rig, rows

pytestmark = pytest.mark.usefixtures("one_thread")


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass
class Scaled:
    value: torch.Tensor

    def __post_init__(self):
        self.value = 2 * self.value
        self.negated = -self.value


def test_requests_that_wait_together_share_passes_up_to_the_limit(rig):
    model, inputs = network(), rows(1, 2, 3, 1, 2, 3, 1)
    served = rig(model, batch_limit=3, queue_limit=2)
    served.together(inputs)
    assert_close(served.answers(inputs), [model(each) for each in inputs])
    assert served.sizes == [6, 6, 1]


def test_sequential_requests_run_alone_and_in_order(rig):
    served = rig(network(), inference_mode="sequential", queue_limit=2)
    served.together(rows(3, 1, 2, 4))
    assert served.sizes == [3, 1, 2, 4]


@pytest.mark.parametrize(("queue_limit", "sizes"), [(3, [2, 2, 3]), (2, [1, 2, 3, 1])])
def test_only_requests_in_the_queue_are_joined(rig, queue_limit, sizes):
    served = rig(lambda x: x, queue_limit=queue_limit)
    served.together(rows(1, 1))
    served.together([*rows(1), *rows(2, shape=(2,)), *rows(3, shape=(3,)), *rows(1)])
    assert served.sizes == sizes


def test_only_requests_whose_other_arguments_agree_are_joined(rig):
    def model(x, option):
        return x + len(repr(option))

    options = [1, 1.0, True, 0.0, -0.0, "1", None, (1,), [1], torch.tensor(1), torch.tensor(10)]
    calls = [((x,), {"option": option}) for x in rows(1, 2) for option in options]
    calls += [((x,), {"option": bytearray(1)}) for x in rows(1, 2)]
    served = rig(model)
    served.together(calls)
    assert_identical(served.answers(calls), [model(*inputs, **named) for inputs, named in calls])
    assert served.sizes == [3] * len(options) + [1, 2]


FORMS = st.recursive(
    st.sampled_from([0, 1, 2]),
    lambda inner: (
        st.tuples(inner, st.none())
        | st.lists(inner, min_size=1, max_size=2)
        | st.builds(Pair, inner, inner)
        | st.fixed_dictionaries({"a": inner, "b": inner})
    ),
    max_leaves=4,
)
CALLS = st.lists(
    st.tuples(
        st.integers(0, 3), st.sampled_from([2, 3]), st.sampled_from([torch.int64, torch.half])
    ),
    min_size=2,
    max_size=8,
)


@settings(max_examples=20)
@given(FORMS, CALLS, st.integers(2, 8))
def test_joining_and_splitting_is_invisible(form, shapes, batch_limit):
    """Each number in `form` is the axis on which that output holds its samples."""

    def model(x, extra):
        cube = (x + extra["y"]).unsqueeze(2).expand(-1, -1, 4)
        return torch.utils._pytree.tree_map_only(int, lambda axis: cube.movedim(0, axis), form)

    calls = []
    for count, width, dtype in shapes:
        x, y = torch.randint(100, (2, count, width)).to(dtype)
        calls.append(((x,), {"extra": {"y": y}}))
    expected = [model(*inputs, **named) for inputs, named in calls]
    with contextlib.closing(Rig(model, batch_limit=batch_limit)) as served:
        served.together(calls)
        answers = served.answers(calls)

    assert repr(answers) == repr(expected)
    kinds = [shape[1:] for shape in shapes if shape[0]]
    passes = sum(-(-kinds.count(kind) // batch_limit) for kind in set(kinds))
    assert len(served.passes) == passes + len(shapes) - len(kinds)
    tensors = [each for each in torch.utils._pytree.tree_leaves(answers) if each is not None]
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in tensors)
    assert len({each.data_ptr() for each in tensors} - {0}) == sum(t.numel() > 0 for t in tensors)


def test_a_dataclass_comes_back_without_a_second_post_init(rig):
    served, inputs = rig(Scaled), rows(1, 2)
    for _ in range(2):
        answers = served.answers(inputs)
        assert {type(each) for each in answers} == {Scaled}
        assert_identical(list(map(vars, answers)), [vars(Scaled(x)) for x in inputs])
    assert served.sizes == [3]


class Attributes(dict):
    def __init__(self, **parts):
        super().__init__(parts)
        self.__dict__ = self


class Store(UserDict):
    __copy__ = property()  # As in most mappings that are no dict, there is none.


def test_home_made_mappings_never_show_a_caller_other_rows(rig):
    served, inputs = rig(lambda given: Attributes(x=given["x"])), rows(1, 2)
    for kind in (dict, dict, Store):
        answers = served.answers([((kind(x=x),), {}) for x in inputs])
        assert_identical([each.x for each in answers], inputs)
    assert len(served.passes) == 2


def test_a_transformers_output_keeps_its_class(rig):
    @dataclasses.dataclass
    class Output(pytest.importorskip("transformers.utils").ModelOutput):
        loss: object = None
        logits: object = None
        states: object = None

    served, inputs = rig(lambda x: Output(logits=x + 1, states=(x, -x))), rows(1, 2)
    for _ in range(2):
        for answer, x in zip(served.answers(inputs), inputs, strict=True):
            assert (type(answer), answer.loss) == (Output, None)
            assert_identical((answer.logits, answer[1]), (x + 1, (x, -x)))
    assert served.sizes == [3]


def test_an_lstms_state_is_split_on_its_own_axis_though_layers_equal_samples(rig):
    model, inputs = nn.LSTM(5, 2, num_layers=2, batch_first=True).double(), rows(1, 1, shape=(2, 5))
    served = rig(model)
    served.together(inputs)
    assert_close(served.answers(inputs), [model(each) for each in inputs])
    assert served.sizes == [2]


def test_packed_sequences_run_alone(rig):
    model = nn.GRU(5, 2).double()
    calls = [((nn.utils.rnn.pack_sequence(rows(1, n), False),), {}) for n in (2, 3)]
    assert_close(rig(model).answers(calls), [model(*inputs) for inputs, _ in calls])


UNSPLITTABLE = {
    "a scalar loss": lambda x: (x, x.mean()),
    "a constant as long as the batch": lambda x: (x, torch.arange(4.0)),
    "a number": lambda x: (x, len(x)),
    "a list": lambda x: x.tolist(),
    "a matrix of pairs": lambda x: x @ x.T,
    "flattened by feature": lambda x: x.T.flatten(),
    "squeezed": lambda x: x.sum(1).squeeze(),
    "mixed samples": lambda x: x - x.mean(0),
    "time on the first axis": lambda x: x.cumsum(0),
    "sorted": lambda x: x.sort(0, descending=True).values,
    "one sample only": lambda x: x.view(1, 5),
    "nothing": lambda x: (),
}


@pytest.mark.parametrize("name", UNSPLITTABLE)
def test_a_model_without_a_row_per_sample_runs_each_request_alone(rig, caplog, name):
    model, inputs = UNSPLITTABLE[name], rows(1, 1, 1, 1)
    served = rig(model)
    for _ in range(2):
        assert_close(served.answers(inputs), [model(each) for each in inputs])
    assert served.sizes == [1] * 4
    assert caplog.text.count("one at a time") == 1


@pytest.mark.parametrize(
    ("model", "harmless", "telling"),
    [
        (UNSPLITTABLE["mixed samples"], [torch.ones(1, 5).double()] * 2, rows(1, 1)),
        (UNSPLITTABLE["squeezed"], rows(2, 2), rows(2, 1)),
        (lambda x: x if len(x) < 4 else x.flip(0), rows(1, 1), rows(1, 1, 1, 1, 1)),
        (lambda x: x[x[:, 0] > 0], [x.abs() for x in rows(1, 1)], [-x.abs() for x in rows(1, 1)]),
    ],
    ids=["equal samples", "no single sample", "few requests", "shape by value"],
)
def test_a_trial_that_could_not_show_a_fault_does_not_vouch_for_it(rig, model, harmless, telling):
    served = rig(model)
    served.together(harmless), served.together(harmless)
    assert len(served.passes) == 1
    assert_close(served.answers(telling), [model(each) for each in telling])


def test_a_new_model_is_tried_anew(rig):
    served, inputs, mixing = rig(lambda x: x), rows(1, 2), UNSPLITTABLE["mixed samples"]
    served.together(inputs)
    served.server.update_model(served.gated(mixing))
    assert_close(served.answers(inputs), [mixing(each) for each in inputs])


def test_inputs_of_unlike_lengths_are_never_joined(rig):
    served = rig(lambda x, table: x @ table)
    calls = [((x, table), {}) for x, table in zip(rows(1, 1), rows(5, 5), strict=True)]
    assert_close(served.answers(calls), [x @ table for (x, table), _ in calls])
    assert served.sizes == [1, 1]


@pytest.mark.parametrize("tried", [False, True])
@pytest.mark.parametrize("kind", [ValueError, SystemExit])
def test_bad_requests_fail_alone_and_leave_batching_on(rig, tried, kind):
    def picky(x):
        x.add_(1)  # A retry must not see this twice.
        if x.min() < 0:
            raise kind(x.min().item())
        return x

    def numbered(*numbers):
        return [torch.full((1, 2), number) for number in numbers]

    served = rig(picky)
    if tried:
        served.together(numbered(1, 2, 3))
    futures = served.together(numbered(1, -5, 2, 3, -7))

    assert_identical([futures[i].result() for i in (0, 2, 3)], numbered(2, 3, 4))
    for future, value in ((futures[1], -4), (futures[4], -6)):
        error = future.exception()
        assert (type(error), error.args, error.__context__) == (kind, (value,), None)
        assert traceback.extract_tb(error.__traceback__)[-1].name == "picky"
    served.together(numbered(1, 2)), served.together(numbered(1, 2))
    assert served.sizes == [2]
