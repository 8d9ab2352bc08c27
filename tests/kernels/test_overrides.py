"""Replacing torch's kernels touches only the thread that trains, and only while it does."""

import concurrent.futures
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

from paralleltrain.kernels import fast_kernels
from tests.kernels.compare import assert_as_plain, gradients

pytestmark = pytest.mark.usefixtures("overrides")


def table():
    names = "mm", "mm.out", "addmm", "addmm.out", "dropout", "lstm.data"
    return [torch._C._dispatch_dump_table(f"aten::{name}") for name in names]


def product():
    return torch.arange(6400.0).sin().view(16, 400) @ torch.arange(6400.0).cos().view(400, 16)


def dropped():
    torch.manual_seed(0)
    return functional.dropout(torch.ones(10000))


def job():
    model = nn.Sequential(nn.Linear(16, 600), nn.Dropout(), nn.Linear(600, 8))
    return model, [(torch.randn(16, 16), torch.randint(8, (16,))) for _ in range(3)]


def test_a_fit_uses_them_in_silence_and_leaves_torchs_table_as_it_was(here, calls, capfd):
    before, (model, batches) = table(), job()
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            here(model).fit(batches)
    finally:
        torch.set_warn_always(False)
    assert calls["matmul"]
    assert calls["dropout"]
    assert (table(), capfd.readouterr().err) == (before, "")
    with pytest.raises(Exception, match="division"):
        here(model, loss=lambda *_: 1 / 0).fit(batches)
    assert table() == before


def test_the_users_warnings_are_not_repeated():
    with fast_kernels():
        pass
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(3):
            with fast_kernels():
                warnings.warn("once", stacklevel=1)
    assert len(shown) == 1


def test_they_nest(calls):
    before = table()
    with fast_kernels():
        with fast_kernels():
            product()
        product()
    product()
    assert (calls["matmul"], table()) == (2, before)


def test_another_thread_keeps_torchs_bits_while_they_come_and_go(calls):
    wanted = product(), dropped()

    def compute():
        for _ in range(300):
            torch.testing.assert_close((product(), dropped()), wanted, rtol=0, atol=0)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        other = pool.submit(compute)
        while not other.done():
            with fast_kernels():
                concurrent.futures.wait([other], 1e-4)
        other.result()
    assert not calls


def test_two_wrappers_train_in_two_threads(here, calls):
    before, meeting = table(), threading.Barrier(2, timeout=30)

    def loss(output, target):
        meeting.wait()
        return functional.cross_entropy(output, target)

    fits = [(here(model, loss=loss), batches) for model, batches in (job(), job())]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda each: each[0].fit(each[1]), fits))
    assert [each.batches for each in results] == [3, 3]
    assert calls["dropout"] >= 2
    assert table() == before


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously")
@pytest.mark.parametrize("is_first", [True, False])
def test_the_users_own_kernel_comes_first(is_first):
    def register():
        library.impl("mm", lambda left, right: torch.zeros(16, 16), "CPU")

    before = table()
    with torch.library._scoped_library("aten", "IMPL") as library:
        _ = is_first and register()
        with fast_kernels():
            _ = is_first or register()
            assert not product().any()
        assert not product().any()
    assert table() == before


def test_turning_onednn_off_gives_torchs_bits(calls, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    def run():
        packed = nn.utils.rnn.pack_sequence([torch.randn(3, 2), torch.randn(2, 2)])
        return product(), dropped(), nn.LSTM(2, 2)(packed)[1]

    assert_as_plain(run, tolerance=0)
    assert not calls


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_uses_them(calls, backend):
    def run():
        torch.compiler.reset()
        layer, input = nn.Linear(16, 600), torch.randn(20, 16)
        forward = torch.compile(
            lambda x: (layer(x), functional.dropout(layer(x))), backend=backend, fullgraph=True
        )
        output, thinned = forward(input)
        torch.testing.assert_close(thinned, 2 * output * (thinned != 0))
        return output, gradients([output], layer.parameters())

    assert_as_plain(run)
    assert calls["matmul"]
    torch.compiler.reset()
