"""Embeddings with sparse=True, of which each worker has a replica."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from paralleltrain import DataError, DivergedError
from paralleltrain.embeddings import row_kernels
from tests.support import recommender as rec
from tests.support.helpers import assert_close, assert_identical, weights_of
from tests.support.oracle import Simulation
from tests.support.tables import MODES, SHARED, trained


@given(st.lists(st.integers(0, 2**62) | st.integers(0, 5), max_size=40))
def test_rows_are_summed_by_id(numbers):
    ids, rows = torch.tensor(numbers, dtype=torch.int64), torch.randn(len(numbers), 3).double()
    found, sums = row_kernels.sum_by_id(ids, rows)
    assert found.tolist() == list(dict.fromkeys(numbers))
    for number, total in zip(found, sums, strict=True):
        assert_close(total, rows[ids == number].sum(0))


@pytest.mark.parametrize("over", ["all", "touched"])
def test_rows_are_averaged_and_the_rest_keep_their_bits(build, group, over):
    model, batches = rec.Recommender(), rec.clicks(13)
    before = weights_of(model)
    expected = rec.with_replicas(model, batches, group["workers"], 2, touched=over == "touched")
    wrapper = build(model, **rec.options(**group, averaging_frequency=2, row_averaging=over))
    wrapper.fit(batches)
    assert_close(trained(wrapper), expected)
    assert_identical(model.idle.weight, before["idle.weight"])
    assert_identical(model.deep.weight[rec.UNTOUCHED :], before["deep.weight"][rec.UNTOUCHED :])


def test_state_that_only_one_worker_has_made_reaches_the_others(build):
    model, batches = rec.Recommender(), rec.clicks(5)
    wrapper = build(model, **rec.options(workers=3))
    expected = rec.with_replicas(model, batches[:1], 3)
    wrapper.fit(batches[:1])
    assert_close(trained(wrapper), expected)


def test_workers_may_keep_their_own_optimizer_state(build):
    model, batches = rec.Recommender(), rec.clicks(12)
    expected = rec.with_replicas(model, batches, 2, states=False)
    wrapper = build(model, **rec.options(average_updaters=False))
    wrapper.fit(batches[:6])
    wrapper.fit(batches[6:])
    assert_close(trained(wrapper), expected)


@pytest.mark.parametrize("mode", MODES)
def test_traffic_does_not_grow_with_the_table(build, mode):
    sent = []
    for rows in (rec.ROWS, 20_000):
        model = rec.Recommender(rows)
        before = weights_of(model)
        sent.append(build(model, **rec.options(**MODES[mode])).fit(rec.clicks(8)).bytes_sent)
        for name in ("wide.weight", "deep.weight"):
            weight = model.get_parameter(name)
            assert_identical(weight[rec.UNTOUCHED :], before[name][rec.UNTOUCHED :])
            assert not torch.equal(weight, before[name])
    assert sent[1] < 1.1 * sent[0]


def test_under_a_rule_a_model_of_tables_alone_is_averaged(build):
    model, batches = rec.Recommender(), rec.clicks(8)
    model.head.requires_grad_(False)
    expected = rec.with_replicas(model, batches, 2, states=False)
    wrapper = build(model, **rec.options(**SHARED, averaging_frequency=1))
    wrapper.fit(batches)
    assert_close(trained(wrapper), expected)


def renormalising(model, batch, optimizer):
    loss = rec.step(model, batch, optimizer)
    model.deep.weight.data.mul_(1 - loss / 100)
    return loss


def penalising(model, batch, optimizer):
    optimizer.zero_grad()
    loss = rec.loss(model(batch[0]), batch[1]) + model.deep.weight.square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


class Shrinking(torch.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["params"][1].data.mul_(0.99)


@pytest.mark.parametrize("way", ["write", "dense gradient", "momentum", "optimizer", "max_norm"])
def test_rows_that_change_without_a_sparse_gradient_are_averaged_too(build, way):
    def make(model):
        kind = Shrinking if way == "optimizer" else torch.optim.SGD
        return kind(model.parameters(), lr=0.5, momentum=0.9 * (way == "momentum"))

    step = {"write": renormalising, "dense gradient": penalising}.get(way, rec.step)
    model, batches = rec.Recommender(), rec.clicks(9)
    model.deep.max_norm = 1.0 if way == "max_norm" else None
    expected = Simulation(model, make, 2, average_updaters=False).run(batches, step=step)
    build(model, optimizer=make, train_step=step, average_updaters=False).fit(batches)
    assert_close(model.state_dict(), expected.model.state_dict())


def test_a_late_write_to_other_rows_is_found(build):
    def step(model, batch, optimizer):
        if len(batch[1]) == 3:
            model.deep.weight.data[-1] = 7
        return rec.step(model, batch, optimizer)

    model = rec.Recommender()
    build(model, **rec.options(train_step=step, workers=1)).fit(rec.clicks(5))
    assert model.deep.weight[-1].tolist() == [7] * 4


@pytest.mark.parametrize("mode", ["averaging", "top k"])
def test_a_run_cut_inside_a_round_resumes_to_the_same_bits(build, tmp_path, mode):
    model, batches = rec.Recommender(), rec.clicks(14)
    twin, third = copy.deepcopy(model), copy.deepcopy(model)
    options = rec.options(**MODES[mode], averaging_frequency=2, row_averaging="touched")
    unbroken = build(model, **options)
    unbroken.fit(batches)
    build(twin, **options, checkpoints=tmp_path).fit(batches, max_batches=7)
    resumed = build(third, **options, checkpoints=tmp_path)
    resumed.fit(batches, resume=True)
    assert_identical(trained(resumed), trained(unbroken))


@pytest.mark.parametrize("call", ["fit", "evaluate"])
def test_an_id_out_of_range_is_named(build, call):
    wrapper = build(rec.Recommender(), **rec.options())
    with pytest.raises(DataError, match=r"wide\.weight has ids from 0 to 59.* asked for 60"):
        getattr(wrapper, call)([(torch.tensor([[1, 60, 2]]), torch.ones(1).double())])


def test_a_subclass_may_map_ids_into_range(build):
    class Hashed(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids % len(self.weight))

    model = Hashed(5, 3, sparse=True)
    before = weights_of(model)["weight"]
    build(model).fit([(torch.tensor([1001]), torch.tensor([0]))] * 2)
    assert (model.weight != before).any(1).tolist() == [False, True, False, False, False]


def test_rows_that_are_not_finite_are_not_shared(build):
    model = nn.Embedding(5, 3, sparse=True)
    before = weights_of(model)
    wrapper = build(model, loss=lambda output, target: (output * torch.inf).sum())
    with pytest.raises(DivergedError, match="weight is no longer finite"):
        wrapper.fit([(torch.tensor([1]), torch.tensor([0]))])
    assert_identical(model.state_dict(), before)


def test_row_averaging_needs_a_table(build):
    with pytest.raises(ValueError, match="sparse=True"):
        build(nn.Embedding(5, 3), row_averaging="touched")
