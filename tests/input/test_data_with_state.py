"""Data that has a position or generators of its own, or that depends on the run."""

import copy
import os
import random
import types

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from tests.support.helpers import Journal, adam, assert_close, listener, network, samples
from tests.support.oracle import Simulation, cross_entropy_step, plain_loop

INPUTS, LABELS = samples(48)
ROWS = list(zip(INPUTS, LABELS, strict=True))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


class Rows(Dataset):
    """Row `pick(index)`."""

    def __init__(self, pick):
        self.pick = pick

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return ROWS[int(self.pick(index)) % 48]


class Counter:
    def __init__(self):
        self.place = 0

    def __call__(self, _):
        self.place += 5 + self.place // 100
        return self.place


class Visits(dict):
    def __call__(self, index):
        self[index] = self.get(index, 0) + 1
        return index * self[index]


class OpensLate:
    def __init__(self, path):
        self.path, self.file = path, None

    def __call__(self, _):
        self.file = self.file or self.path.open()
        return next(self.file)

    def __del__(self):
        if self.file:
            self.file.close()


def drawing(generator, draw):
    return DataLoader(Subset(Rows(lambda _: draw(generator)), range(48)), 8)


def noisy_collate(generator):
    def collate(rows):
        inputs, labels = default_collate(rows)
        return inputs + torch.rand((), generator=generator), labels

    return DataLoader(ROWS, 8, collate_fn=collate)


WITH_POSITION = {
    "counter": lambda _: DataLoader(Rows(Counter()), 8),
    "visits": lambda _: DataLoader(Rows(Visits()), 8),
    "file": lambda path: DataLoader(Rows(OpensLate(path)), 8),
    "numpy": lambda _: drawing(np.random.default_rng(0), lambda each: each.integers(48)),
    "python": lambda _: drawing(random.Random(0), lambda each: each.randrange(48)),
    "collate_fn": lambda _: noisy_collate(torch.Generator().manual_seed(0)),
}


@pytest.fixture
def lines(tmp_path):
    (path := tmp_path / "lines").write_text("".join(f"{n * n}\n" for n in range(200)))
    return path


@pytest.mark.parametrize("kind", WITH_POSITION)
def test_a_data_set_with_a_position_is_read_once_and_stays_split(build, synchronous, lines, kind):
    for is_exact in (True, False):
        model, plain, data = network(), WITH_POSITION[kind](lines), WITH_POSITION[kind](lines)
        if is_exact:
            plain_loop(wanted := copy.deepcopy(model), sgd(wanted), plain, epochs=3)
        else:
            wanted = Simulation(model, sgd, 2).run([b for _ in range(3) for b in plain]).model
        with (synchronous if is_exact else build)(model) as wrapper:
            wrapper.fit(data)
            assert wrapper.fit(data, epochs=2).fallback is None
        assert_close(model.state_dict(), wanted.state_dict())


@pytest.mark.parametrize("kind", ["counter", "numpy", "collate_fn"])
def test_that_position_is_found_again_on_resume(synchronous, tmp_path, kind):
    model = network()
    plain_loop(wanted := copy.deepcopy(model), sgd(wanted), WITH_POSITION[kind](None), epochs=3)
    for limit in (2, 6, 9, 18):
        with synchronous(model, checkpoints=tmp_path) as wrapper:
            wrapper.fit(WITH_POSITION[kind](None), 3, max_batches=limit, resume=True)
    assert_close(model.state_dict(), wanted.state_dict())


class Caching(Dataset):
    def __init__(self):
        self.cache, self.handle = {}, None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.handle = self.handle or os.getpid()
        return (self.cache.setdefault(index, self.handle),)


def test_a_cache_or_a_handle_is_no_position(build, tmp_path):
    journal, data = Journal(tmp_path), Caching()
    wrapper = build(network(), train_step=journal)
    wrapper.fit(DataLoader(data, 2))
    assert set(journal.take_ids()) == set(wrapper.worker_pids)
    assert (data.cache, data.handle) == ({}, None)


def by_the_model(model):
    return lambda index: index + 1000 * model(INPUTS[index]).abs().sum().item()


def rollouts(model):
    for start in range(0, 48, 8):
        yield INPUTS[start : start + 8], model(INPUTS[start : start + 8]).argmin(1)


class Sampled:
    def __init__(self, pick):
        self.pick = pick

    def __iter__(self):
        return ([int(self.pick(start + n)) % 48 for n in range(8)] for start in range(0, 48, 8))


SOURCES = {
    "data set": lambda pick: DataLoader(Rows(pick), 8),
    "sampler": lambda pick: DataLoader(ROWS, batch_sampler=Sampled(pick)),
    "generator": lambda pick: (default_collate([ROWS[n] for n in b]) for b in Sampled(pick)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_data_that_calls_the_model_sees_its_weights(build, synchronous, source):
    model, make = network(), SOURCES[source]
    plain_loop(wanted := copy.deepcopy(model), sgd(wanted), make(by_the_model(wanted)))
    with synchronous(model) as wrapper:
        assert "refers to the model" in wrapper.fit(make(by_the_model(model))).fallback
        assert_close(model.state_dict(), wanted.state_dict())
        assert wrapper.fit(DataLoader(ROWS, 8)).fallback is None

    simulation = Simulation(model, sgd, 2)
    batches = iter(make(by_the_model(simulation.model)))
    for _ in range(3):
        simulation.run([next(batches), next(batches)])
    build(model).fit(make(by_the_model(model)))
    assert_close(model.state_dict(), simulation.model.state_dict())


def test_a_batch_may_carry_the_models_graph(synchronous):
    def losses(model):
        return (cross_entropy(model(x), y).view(1) for x, y in rollouts(model))

    def step(_, loss, optimizer):
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        return loss

    model = network()
    plain_loop(wanted := copy.deepcopy(model), sgd(wanted), losses(wanted), step=step)
    synchronous(model, train_step=step).fit(losses(model))
    assert_close(model.state_dict(), wanted.state_dict())


LEVEL = 0


def raise_level(_):
    global LEVEL
    LEVEL += 7


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("changer", ["listener", "light listener", "global", "step"])
def test_data_sees_what_the_run_changes(synchronous, source, changer):
    def made():
        global LEVEL
        LEVEL, course = 0, types.SimpleNamespace(level=0)

        def change(_):
            course.level += 7

        def step(model, batch, optimizer):
            change(None)
            return cross_entropy_step(model, batch, optimizer)

        if changer == "global":
            return SOURCES[source](lambda index: index + LEVEL), raise_level, None
        return SOURCES[source](lambda index: index + course.level), change, step

    model, (plain, change, _) = network(), made()
    optimizer = sgd(wanted := copy.deepcopy(model))
    for batch in plain:
        change(cross_entropy_step(wanted, batch, optimizer))
    data, change, step = made()
    hearing = listener(changer != "light listener", on_round_end=change)
    options = {"train_step": step} if changer == "step" else {"listeners": hearing}
    result = synchronous(model, **options).fit(data)
    assert changer == "step" or result.fallback is None
    assert_close(model.state_dict(), wanted.state_dict())


class Heavy:
    """A sample that counts its journeys."""

    pickled = 0

    def __init__(self, number):
        self.number = torch.tensor(number)

    def __reduce__(self):
        Heavy.pickled += 1
        return Heavy, (self.number.item(),)


def numbers_of(rows):
    return [torch.stack([each.number for each in rows])]


def test_a_call_pays_for_what_it_reads(build, tmp_path):
    journal, rows = Journal(tmp_path), [Heavy(number) for number in range(3000)]
    wrapper = build(network(), train_step=journal, eval_step=lambda *_: 0.0)
    data = DataLoader(rows, 20, collate_fn=numbers_of)
    Heavy.pickled = 0
    wrapper.fit(data, max_batches=2), wrapper.fit(data, max_batches=2)
    wrapper.evaluate(DataLoader(Subset(rows, range(40)), 20, collate_fn=numbers_of))
    assert Heavy.pickled == 0
    wrapper.fit(data)
    assert journal.take_ids() == list(range(3000))


def test_who_loads_a_large_list_does_not_change_its_draws(build, tmp_path):
    def drawn(rows):
        return [torch.rand(1) if rows[0].number > 40 else torch.zeros(1)]

    def step(*_):
        return torch.rand(1).item()

    journal, rows = Journal(tmp_path, step), [Heavy(number) for number in range(3000)]
    runs = []
    for count in (100, 3000):
        with build(network(), train_step=journal, seed=0, workers=1) as wrapper:
            wrapper.fit(DataLoader(rows[:count], 20, collate_fn=drawn), max_batches=5)
        runs.append([note for _, note in journal.take()])
    assert runs[0] == runs[1]


class Experiment:
    def __init__(self):
        self.model, self.scale = network(), 2

    def collate(self, rows):
        return self.scaled(*default_collate(rows))

    def scaled(self, inputs, labels):
        return inputs * self.scale, labels

    def relabel(self, rows):
        return self.labelled(self.collate(rows)[0])

    def labelled(self, inputs):
        return inputs, self.model(inputs).argmin(1)


def test_a_method_uses_the_model_only_if_it_names_it(synchronous):
    wrapper = synchronous((own := Experiment()).model)
    assert wrapper.fit(DataLoader(ROWS, 8, collate_fn=own.collate)).fallback is None
    assert "collate_fn.model" in wrapper.fit(DataLoader(ROWS, 8, collate_fn=own.relabel)).fallback


def test_a_step_may_begin_to_change_the_data_late(synchronous):
    def made():
        course = types.SimpleNamespace(level=0)

        def step(model, batch, optimizer):
            if optimizer.state and next(iter(optimizer.state.values()))["step"] >= 3:
                course.level += 7
            return cross_entropy_step(model, batch, optimizer)

        return SOURCES["generator"](lambda index: index + course.level), step

    model, (plain, step) = network(), made()
    plain_loop(wanted := copy.deepcopy(model), adam(wanted), plain, step=step)
    data, step = made()
    synchronous(model, optimizer=adam, train_step=step).fit(data)
    assert_close(model.state_dict(), wanted.state_dict())
