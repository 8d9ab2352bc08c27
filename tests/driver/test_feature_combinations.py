"""The features in pairs: any two values of different columns meet in some row of the table."""

import copy
import itertools
from typing import NamedTuple

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from paralleltrain import earlystopping as es
from paralleltrain import sync
from paralleltrain.embeddings import HostDeviceMix, ParameterServer
from tests.support import recommender as rec
from tests.support.faults import die, is_first_time
from tests.support.helpers import assert_identical, listener
from tests.support.oracle import Simulation, plain_loop
from tests.support.rule_oracles import joined
from tests.support.tables import trained

TABLE = """
averaging  none        zmq    bf16  -       death  -
averaging  replicated  shm    fp32  -       -      early
averaging  host        torch  fp32  -       -      -
averaging  server      zmq    fp16  resume  -      early
averaging  cached      shm    bf16  resume  -      -
outer      none        torch  fp16  -       -      -
outer      replicated  zmq    fp16  resume  -      early
outer      host        shm    fp32  resume  -      -
outer      server      zmq    bf16  resume  -      -
outer      cached      shm    bf16  -       death  early
shared     none        shm    fp16  resume  -      early
shared     replicated  torch  bf16  resume  -      -
shared     host        zmq    fp16  -       -      -
shared     server      torch  fp32  -       death  early
shared     cached      zmq    fp32  resume  -      -
encoded    none        torch  bf16  resume  -      early
encoded    replicated  zmq    bf16  -       -      -
encoded    host        zmq    fp16  resume  death  early
encoded    server      torch  fp32  resume  -      -
encoded    cached      shm    fp16  -       -      -
custom     none        zmq    fp32  -       -      early
custom     replicated  shm    fp32  resume  death  -
custom     host        shm    bf16  -       -      early
custom     server      shm    fp16  -       -      -
custom     cached      torch  fp16  resume  -      early
"""


class Mean(sync.GradientRule):
    def combine(self, gradients, states, group):
        for gradient in gradients:
            group.all_reduce(gradient.mul_(group.share))


SHARED = {"training_mode": "shared_gradients", "averaging_frequency": 2}
MODES = {
    "averaging": {"averaging_frequency": 2},
    "outer": {"averaging_frequency": 2, "outer_optimizer": sync.OuterNesterov(momentum=0.5)},
    "shared": SHARED,
    "encoded": {**SHARED, "gradients_accumulator": sync.EncodedGradientsAccumulator(None, 0.05)},
    "custom": {"training_mode": "custom", "gradients_accumulator": Mean()},
}
PLACEMENTS = {
    "none": None,
    "replicated": None,
    "host": HostDeviceMix(),
    "server": ParameterServer(servers=2),
    "cached": ParameterServer(vocab_cache_size=14),
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
COLUMNS = {
    "mode": MODES,
    "tables": PLACEMENTS,
    "transport": ["shm", "zmq", "torch"],
    "precision": DTYPES,
    "resume": ["resume", ""],
    "death": ["death", ""],
    "early": ["early", ""],
}


class Row(NamedTuple):
    mode: str
    tables: str
    transport: str
    precision: str
    resume: str
    death: str
    early: str


ROWS = [Row(*(cell.strip("-") for cell in line.split())) for line in TABLE.strip().splitlines()]

WORKERS, EPOCHS, BATCH_SIZE = 2, 3, 4
IDS, LABELS = map(torch.cat, zip(*rec.clicks(12, BATCH_SIZE, torch.float32), strict=True))
#: A sample's number follows its ids.
INPUTS = torch.cat([IDS, torch.arange(len(IDS))[:, None]], 1)
DATA = DataLoader(TensorDataset(INPUTS, LABELS), BATCH_SIZE)
# Learning makes this score worse, so the best model is the first, and predates a death or a cut.
CONTRARY = DataLoader(TensorDataset(INPUTS, 1 - LABELS), BATCH_SIZE)
#: Both are in the second epoch. The cut is inside a round, where a round has several steps.
FATAL_STEP, CUT = 7, len(DATA) + 10


class Witness(rec.Recommender):
    """Its committed state tells how often each sample was trained on."""

    def __init__(self, row):
        super().__init__(dtype=torch.float32)
        for table in (self.wide, self.deep, self.idle):
            table.sparse = row.tables != "none"
        self.computes_in = DTYPES[row.precision]
        #: If set, the worker that creates this file dies.
        self.marker = None
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("visits", torch.zeros(len(IDS), EPOCHS * len(DATA)))

    def forward(self, inputs):
        assert self.head(torch.zeros(12, device=inputs.device)).dtype == self.computes_in
        if self.training:
            if self.marker and self.steps == FATAL_STEP and is_first_time(self.marker):
                die()
            self.visits[inputs[:, -1], self.steps] = 1
            self.steps += 1
        return super().forward(inputs[:, :-1])


def optimizers(model):
    if model.deep.sparse:
        return rec.optimizers(model)
    return {"all": torch.optim.Adam(model.parameters(), lr=0.05)}


def autocast(row):
    return torch.autocast("cpu", DTYPES[row.precision], row.precision != "fp32", False)


def loss_of(model, data, row):
    inputs, labels = data.dataset.tensors
    with torch.no_grad(), autocast(row):
        return rec.loss(copy.deepcopy(model).eval()(inputs), labels).item()


def in_plain_torch(row, model):
    """The state after all epochs, where an oracle covers the row."""
    batches = list(DATA) * EPOCHS
    if row.mode == "custom":
        plain_loop(model, optimizers(model), joined(batches, WORKERS), step=rec.step)
        return model.state_dict()
    if row.mode != "averaging":
        return None
    if row.tables == "none":
        simulation = Simulation(model, lambda each: optimizers(each)["all"], WORKERS, 2)
        return simulation.run(batches, step=rec.step).model.state_dict()
    oracle = rec.with_replicas if row.tables == "replicated" else rec.with_placed_tables
    return oracle(model, batches, WORKERS, 2)


def train(build, row, model, cut=None, **options):
    """The wrapper, closed, and the result of its fit or of early stopping."""
    options |= {"transport": row.transport, "precision": row.precision, **MODES[row.mode]}
    options |= {"table_placement": PLACEMENTS[row.tables], "workers": WORKERS}
    with build(model, optimizer=optimizers, loss=rec.loss, **options) as wrapper:
        if not row.early:
            return wrapper, wrapper.fit(DATA, EPOCHS, max_batches=cut, resume=bool(row.resume))
        stop = listener(on_round_end=lambda _: wrapper.stop_fit(), every_batches=cut)
        wrapper.set_listeners(stop)
        config = es.EarlyStoppingConfiguration.Builder().score_calculator(es.DataSetLoss(CONTRARY))
        config.epoch_termination_conditions(es.ScoreImprovement(patience=EPOCHS - 1))
        trainer = es.EarlyStoppingParallelTrainer(config.build(), wrapper, DATA)
        return wrapper, trainer.fit(resume=bool(row.resume))


def test_the_table_has_every_pair():
    def pairs(rows):
        return {pair for row in rows for pair in itertools.combinations(enumerate(row), 2)}

    assert pairs(ROWS) == pairs(itertools.product(*COLUMNS.values()))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(filter(None, row)))
def test_features_work_together(build, tmp_path, row):
    start = Witness(row)
    # Only a death may give other bits than this run's.
    placed = "host" if PLACEMENTS[row.tables] else row.tables
    basic = Row(row.mode, placed, "shm", row.precision, "", "", "")
    unbroken, _ = train(build, basic, copy.deepcopy(start))
    with autocast(row):
        expected = in_plain_torch(row, copy.deepcopy(start))
    for name, weight in unbroken.model.named_parameters() if expected else ():
        tolerance = 1e-5 if row.precision == "fp32" else 1e-2
        torch.testing.assert_close(weight, expected[name], rtol=0, atol=tolerance)

    model, options = copy.deepcopy(start), {}
    model.marker = tmp_path / "died" if row.death else None
    if row.resume:
        options["checkpoints"] = tmp_path / "run"
        train(build, row, model, CUT, **options)
        assert len(IDS) < model.visits.count_nonzero() < EPOCHS * len(IDS)
        model = Witness(row)  # With other weights.
    wrapper, result = train(build, row, model, **options)

    assert model.visits.count_nonzero(1).tolist() == [EPOCHS] * len(IDS)
    before, undisturbed, after = (loss_of(m, DATA, row) for m in (start, unbroken.model, model))
    assert after < min(0.7 * before, 1.1 * undisturbed)
    assert_identical(model.deep.weight[rec.UNTOUCHED :], start.deep.weight[rec.UNTOUCHED :])
    assert (tmp_path / "died").exists() == bool(row.death)
    if not row.death:
        assert_identical(trained(wrapper), trained(unbroken))
    if row.early:
        scores = result.score_vs_epoch
        assert result.termination_reason is es.TerminationReason.EPOCH_TERMINATION_CONDITION
        assert (result.total_epochs, result.best_model_epoch) == (EPOCHS, 0)
        assert result.best_model_score == scores[0] == min(scores.values())
        for each, score in ((result.best_model, scores[0]), (model, scores[EPOCHS - 1])):
            assert loss_of(each, CONTRARY, row) == pytest.approx(score, rel=1e-4)
    else:
        assert [each["samples"] for each in result.history] == [len(IDS)] * EPOCHS
        assert result.worker_failures == bool(row.death and not row.resume)
