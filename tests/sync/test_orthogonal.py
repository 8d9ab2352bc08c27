"""Orthogonalized changes, by themselves and as an outer optimizer's steps."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from paralleltrain import CheckpointError, sync
from paralleltrain.sync import orthogonal
from tests.support import rule_oracles
from tests.support.helpers import adam, assert_close, loader, network
from tests.support.rule_oracles import flat

SIZES = st.sampled_from([1, 2, 7, 64, 65, 66, 130])


def blocks_in(weights):
    ends = itertools.accumulate((each.numel() for each in weights), initial=0)
    places = list(itertools.starmap(slice, itertools.pairwise(ends)))
    return orthogonal.blocks_of(places, list(map(len, weights)))


@given(st.lists(st.tuples(SIZES, SIZES), min_size=1, max_size=3), st.integers(1, 9))
def test_it_follows_the_singular_values_however_the_work_is_shared_out(shapes, workers):
    torch.manual_seed(0)
    weights = nn.ParameterList(torch.randn(each).double().relu() for each in shapes)
    values, blocks = flat(weights), blocks_in(weights)
    wanted = rule_oracles.orthogonalized(values, weights)
    edges = [orthogonal.edge_near(len(values) * n // workers, blocks) for n in range(workers)]
    for origin, stripe in zip(edges, values.tensor_split(edges[1:]), strict=True):
        orthogonal.orthogonalize(stripe, blocks, origin)
    assert_close(values, wanted)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_a_block_keeps_its_norm_and_zeros_and_its_directions_become_alike(scale):
    torch.manual_seed(0)
    before = (torch.randn(8, 100) * torch.logspace(0, -1.3, 8)[:, None]).triu() * scale
    after = before.clone()
    orthogonal.orthogonalize(after.view(-1), blocks_in([after]))
    assert after.norm().item() == pytest.approx(before.norm().item(), rel=0.05)
    assert torch.equal(after == 0, before == 0)
    assert torch.linalg.cond(after) < 2.5 < 15 < torch.linalg.cond(before)


def test_masked_weights_that_only_decay_do_not_get_the_others_changes():
    torch.manual_seed(0)
    is_masked = torch.rand(64, 100) < 0.5
    change = torch.where(is_masked, 1e-4, torch.randn(64, 1) * torch.randn(100) + 0.3)
    orthogonal.orthogonalize(change.view(-1), blocks_in([change]))
    assert change[is_masked].abs().max() < 2e-3 < 0.1 < change[~is_masked].abs().mean()


@pytest.mark.parametrize("value", [0, 1e-42, 1e-25])
def test_a_change_of_next_to_nothing_stays_that(value):
    values = torch.full((4, 4), value, dtype=torch.float32)
    orthogonal.orthogonalize(values.view(-1), blocks_in([values]))
    assert (values.abs() <= 2 * value).all()


def test_the_outer_step_is_that_of_the_mean_change_and_sends_no_more(build, transport):
    def run(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 200), nn.Tanh(), nn.Linear(200, 40)).double()
        expected = rule_oracles.OrthogonalOuter(model, adam, 3, 2)
        outer = sync.OuterNesterov(lr=0.6, momentum=0.75, **options)
        settings = {"averaging_frequency": 2, "workers": 3, "transport": transport}
        with build(model, optimizer=adam, outer_optimizer=outer, **settings) as wrapper:
            return model, expected, sum(wrapper.fit(data).bytes_sent for _ in range(2))

    data = loader(78)
    model, expected, sent = run(orthogonalize=True)
    expected.configure(lr=0.6, momentum=0.75, nesterov=True).run(data).run(data)
    assert_close(flat(model), expected.agreed)
    assert sent == pytest.approx(run()[2], rel=0.05)


def test_embeddings_are_left_alone_and_a_kernel_is_cut_by_its_outputs(build):
    def step(model, batch, optimizer):
        for weight, change in zip(model.parameters(), batch, strict=True):
            weight.data += change.view(weight.shape)
        return 0.0

    kernel = nn.Conv2d(3, 70, 2, bias=False).to(memory_format=torch.channels_last)
    model = nn.ModuleList([nn.Embedding(9, 5), kernel]).double()
    before = [each.detach().clone() for each in model.parameters()]
    changes = [torch.randn_like(each).contiguous() for each in before]
    outer = sync.OuterNesterov(lr=1, momentum=0, orthogonalize=True)
    build(model, train_step=step, outer_optimizer=outer).fit([[each[None] for each in changes]] * 2)
    assert_close(model[0].weight - before[0], changes[0])
    wanted = rule_oracles.orthogonalized(changes[1].flatten(), kernel)
    assert_close((kernel.weight - before[1]).flatten(), wanted)


@pytest.mark.parametrize("options", [{"bits": 8}, {"overlap": True}])
def test_it_refuses_what_it_would_ignore(options):
    with pytest.raises(ValueError, match="neither bits=8 nor overlap"):
        sync.OuterNesterov(orthogonalize=True, **options)


def test_a_checkpoint_without_it_is_refused_by_its_name(build, tmp_path):
    def fit(**options):
        settings = {"outer_optimizer": sync.OuterNesterov(**options), "averaging_frequency": 2}
        with build(network(), checkpoints=tmp_path, **settings) as wrapper:
            wrapper.fit(loader(16), resume=True)

    fit()
    with pytest.raises(CheckpointError, match=r"is now OuterNesterov\(orthogonalize=True\)"):
        fit(orthogonalize=True)
