"""Early stopping: its conditions, scores, savers and results."""

import math
import time

import pytest
import safetensors.torch
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn

from paralleltrain import CheckpointError, DataError, ParallelTrainError, TrainingMode
from paralleltrain import earlystopping as es
from paralleltrain.checkpoint import checkpoint, files
from paralleltrain.earlystopping import TerminationReason as Reason
from paralleltrain.metrics.targets import rows_of
from tests.support import oracle, resumable
from tests.support.checkpoints import alone, saved
from tests.support.defaults import PlainTwin, named_or_not, options_for
from tests.support.early_stopping import configure, search
from tests.support.helpers import (
    Journal,
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    network,
    samples,
    weights_of,
)


def scripted(*scores, direction="maximize"):
    remaining = iter(scores)
    return lambda model: next(remaining), direction


class Recorder(es.EarlyStoppingListener):
    def __init__(self):
        self.calls, self.weights = [], {}

    def on_start(self, config, model):
        self.calls.append("start")

    def on_epoch(self, epoch, score, config, model):
        self.calls.append((epoch, score))
        self.weights[epoch] = weights_of(model)

    def on_completion(self, result):
        self.calls.append(result)


@named_or_not
def test_by_default_it_trains_as_a_plain_loop(synchronous, workers):
    plain, data = PlainTwin(), loader(30, 8)
    wrapper = synchronous(plain.model, optimizer=adam, **options_for(workers))
    config = configure((es.DataSetLoss(data),), es.MaxEpochs(3))
    result = es.EarlyStoppingParallelTrainer(config, wrapper, data).fit()
    plain.assert_trained(result.best_model.state_dict(), data, 3)
    assert (result.fallback, len(wrapper.worker_pids)) == (None, workers or 0)
    inputs, labels = samples(30)
    loss = nn.functional.cross_entropy(result.best_model(inputs), labels)
    assert result.best_model_score == pytest.approx(loss.item())


@pytest.mark.parametrize(("direction", "best"), [("maximize", 1), ("minimize", 0)])
def test_the_best_model_follows_the_direction(build, direction, best):
    own = listener(on_epoch_end=lambda _: None)
    wrapper, recorder = build(network(), listeners=own), Recorder()
    config = configure(scripted(0.5, 0.9, 0.7, direction=direction), es.MaxEpochs(3))
    result = es.EarlyStoppingParallelTrainer(config, wrapper, loader(16), recorder).fit()

    assert recorder.calls == ["start", (0, 0.5), (1, 0.9), (2, 0.7), result]
    assert result.score_vs_epoch == {0: 0.5, 1: 0.9, 2: 0.7}
    assert (result.best_model_epoch, result.total_epochs) == (best, 3)
    assert result.best_model_score == result.score_vs_epoch[best]
    assert result.termination_reason is Reason.EPOCH_TERMINATION_CONDITION
    assert result.termination_details == "MaxEpochs(epochs=3)"
    assert_identical(weights_of(result.best_model), recorder.weights[best])
    assert_identical(weights_of(config.model_saver.load_best(network())), recorder.weights[best])
    assert_identical(weights_of(wrapper.model), recorder.weights[2])
    assert wrapper.listeners == (own,)


@pytest.mark.parametrize(
    ("scores", "condition", "every", "scored", "epochs", "best"),
    [
        ([1, 2, 2, 2], es.ScoreImprovement(2), 1, [0, 1, 2, 3], 4, 1),
        ([1, 2, 1], es.ScoreImprovement(0), 1, [0, 1, 2], 3, 1),
        ([1, 1.3, 1.6, 1.7, 1.8], es.ScoreImprovement(2, 0.5), 1, [0, 1, 2, 3, 4], 5, 4),
        ([1, 0, 0], es.ScoreImprovement(3), 2, [0, 2, 4], 5, 0),
        ([math.nan, 1, 0], es.ScoreImprovement(1), 1, [0, 1, 2], 3, 1),
        ([math.nan, math.nan], es.ScoreImprovement(1), 1, [0, 1], 2, -1),
        ([1, 2, 3], es.BestScore(2), 1, [0, 1, 2], 3, 2),
        ([1, 2], es.MaxEpochs(5), 3, [0, 3], 5, 3),
    ],
)
def test_epoch_conditions(build, scores, condition, every, scored, epochs, best):
    config = configure(scripted(*scores), condition, evaluate_every_n_epochs=every)
    result = search(build(network()), config)
    assert (list(result.score_vs_epoch), result.total_epochs) == (scored, epochs)
    assert (result.best_model_epoch, result.termination_details) == (best, repr(condition))


@pytest.mark.parametrize(
    ("condition", "spike"), [(es.MaxScore(50), 60.0), (es.InvalidScore(), math.inf)], ids=str
)
def test_one_batch_of_one_worker_stops_all_promptly(build, condition, spike):
    def step(model, batch, optimizer):
        time.sleep(0.002)
        return spike if batch[0] == 21 else 1.0

    wrapper = build(network(), train_step=step, averaging_frequency=5)
    config = configure(scripted(), condition, save_last_model=True)
    result = search(wrapper, config, [[torch.tensor([n])] for n in range(20_000)])
    assert result.termination_reason is Reason.ITERATION_TERMINATION_CONDITION
    assert (result.termination_details, result.total_epochs) == (repr(condition), 0)
    assert (result.best_model_epoch, result.score_vs_epoch) == (-1, {})
    for model in (result.best_model, config.model_saver.load_latest(network())):
        assert_identical(weights_of(model), weights_of(wrapper.model))


def test_max_time_ends_a_run_and_a_resumed_one_counts_its_past(build, tmp_path):
    def run(seconds):
        with build(network(), checkpoints=tmp_path) as wrapper:
            config = configure(es.DataSetLoss(loader(8)), es.MaxTime(seconds))
            return search(wrapper, config, resume=True)

    first = run(0.5)
    assert first.termination_details == "MaxTime(seconds=0.5)"
    assert run(0.5).total_epochs == first.total_epochs
    assert run(0.4).total_epochs <= first.total_epochs + 1


@pytest.mark.parametrize(("workers", "conditions"), [(2, [es.InvalidScore()]), (1, [])])
def test_divergence_ends_the_search_and_corrupts_nothing(build, tmp_path, workers, conditions):
    def poison(event):
        batches[3][0][0, 0] = math.nan

    batches, valid = list(loader(16)), loader(12)
    wrapper = build(network(), workers=workers, listeners=listener(on_epoch_end=poison))
    saver = es.LocalFileModelSaver(tmp_path)
    config = configure(es.DataSetLoss(valid), es.MaxEpochs(5), *conditions, model_saver=saver)
    result = search(wrapper, config, batches)

    wanted = Reason.ITERATION_TERMINATION_CONDITION if conditions else Reason.ERROR
    assert (result.termination_reason, result.total_epochs) == (wanted, 1)
    assert f"Worker {workers - 1} failed at batch 3" in result.termination_details
    assert all(each.isfinite().all() for each in wrapper.model.parameters())
    inputs, targets = samples(12)
    loss = nn.functional.cross_entropy(saver.load_best(network())(inputs), targets)
    assert loss.item() == pytest.approx(result.best_model_score)


def test_other_errors_are_raised_and_other_stops_reported(build):
    wrapper = build(network(), listeners=listener(on_epoch_end=lambda e: e.wrapper.stop_fit()))
    result = search(wrapper, configure(scripted(1), es.MaxEpochs(9)))
    assert (result.termination_reason, result.total_epochs) == (Reason.STOPPED, 1)
    with pytest.raises(TypeError, match="one number, not None"):
        search(wrapper, configure(scripted(None), es.MaxEpochs(9)))
    assert len(wrapper.listeners) == 1


class TwoInputs(nn.Bilinear):
    def __init__(self):
        super().__init__(5, 5, 3, dtype=torch.float64)


@pytest.mark.parametrize("make_model", [network, TwoInputs])
def test_with_fewer_batches_than_a_round_every_worker_counts(build, tmp_path, make_model):
    def step(model, batch, optimizer):
        return oracle.cross_entropy_step(lambda x: model(*[x] * inputs), batch, optimizer)

    model, inputs = make_model(), 1 if make_model is network else 2
    wanted = oracle.Simulation(model, adam, 2, frequency=100).run(loader(24), step=step).model
    batches = [((x,) * inputs, y) for x, y in loader(24)]
    saver = es.LocalFileModelSaver(tmp_path / "best")
    wrapper = build(model, optimizer=adam, averaging_frequency=100, checkpoints=tmp_path)
    config = configure(es.DataSetLoss(batches), es.MaxEpochs(1), model_saver=saver)
    result = search(wrapper, config, batches)

    for found in (
        weights_of(result.best_model),
        weights_of(saver.load_best(make_model())),
        safetensors.torch.load_file(tmp_path / "best" / "best_model.safetensors"),
        checkpoint.read(saved(tmp_path)[-1]).model,
    ):
        assert_close(found, weights_of(wanted))
    x, y = samples(24)
    loss = nn.functional.cross_entropy(wanted(*[x] * inputs), y)
    assert result.best_model_score == pytest.approx(loss.item())


def test_validation_runs_once_per_batch_on_the_workers(build, tmp_path):
    def note(model, batch, _):
        return [len(batch[0]), torch.is_grad_enabled(), model.training]

    journal = Journal(tmp_path, note)
    wrapper = build(network(), eval_step=lambda model, batch: journal(model, batch, None))
    result = search(wrapper, configure(es.DataSetLoss(loader(10), average=False), es.MaxEpochs(1)))
    pids, notes = zip(*journal.take(), strict=True)
    assert sorted(notes) == [[2, False, False], [4, False, False], [4, False, False]]
    assert set(pids) == set(wrapper.worker_pids)
    assert result.best_model_score == 10
    assert min(result.training_seconds, result.scoring_seconds) > 0


@pytest.mark.sampled("mode", ["averaging"], ["shared", "overlapped", "custom"])
@pytest.mark.parametrize("mode", ["averaging", "shared", "overlapped", "custom"])
def test_a_resumed_search_ends_as_an_unbroken_one(build, tmp_path, mode):
    def run(seed, folder, epochs):
        settings = resumable.options("one bit" if mode == "custom" else mode)
        if mode == "custom":
            settings["training_mode"] = TrainingMode.CUSTOM
        calculator = es.ClassificationScore(loader(30, dtype=torch.float32), "mcc")
        saver = es.LocalFileModelSaver(tmp_path / "best")
        config = configure(calculator, es.MaxEpochs(epochs), model_saver=saver)
        with build(resumable.new_model(seed), checkpoints=(folder, 50), **settings) as wrapper:
            result = search(wrapper, config, resumable.data(), resume=True)
            best = weights_of(saver.load_best(wrapper.model))
            assert calculator.calculate_score(wrapper) == result.best_model_score
        return [result.score_vs_epoch, result.best_model_epoch, weights_of(result.best_model), best]

    unbroken = run(0, tmp_path / "all", 3)
    folder = alone(saved(tmp_path / "all")[0], tmp_path / "one")
    assert len(run(1, folder, 2)[0]) == 2
    assert_identical(run(2, folder, 3), unbroken)
    assert_identical(run(3, folder, 3), unbroken)


def test_a_checkpoint_of_another_score_is_refused(build, tmp_path):
    wrapper = build(network(), checkpoints=tmp_path)
    search(wrapper, configure(es.DataSetLoss(loader(8)), es.MaxEpochs(1)))
    with pytest.raises(CheckpointError, match=r"lowest loss, and this one for the highest f1"):
        search(
            wrapper,
            configure(es.ClassificationScore(loader(8), "f1"), es.MaxEpochs(2)),
            resume=True,
        )


class Given:
    """Stands for a wrapper whose model gives these outputs."""

    def __init__(self, outputs, targets):
        self.batches = list(zip(outputs.split(3), targets.split(3), strict=True))

    def evaluate(self, _, wanted):
        (metric,) = wanted.values()
        for batch in self.batches:
            metric.update(*batch)
        return {"pairs": metric.compute()}


@pytest.mark.filterwarnings("ignore")
@given(st.integers(0, 999), st.sampled_from([1, 2, 3, 5]), st.integers(2, 30))
def test_scores_equal_scikit_learns(seed, columns, count):
    generator = torch.Generator().manual_seed(seed)
    # Rounding makes ties.
    outputs = torch.randn(count, columns, generator=generator).double().round(decimals=1) - 0.05
    labels = torch.randint(max(columns, 2), (count,), generator=generator)
    assume(outputs.min() < 0)
    guesses = outputs.argmax(1) if columns > 1 else (outputs[:, 0] > 0).long()

    def score(kind, metric, targets=labels, **options):
        found = kind([], metric, **options).calculate_score(Given(outputs, targets))
        return pytest.approx(found)

    assert metrics.matthews_corrcoef(labels, guesses) == score(es.ClassificationScore, "mcc")
    for name in ("precision", "recall", "f1"):
        for average in ("auto", "macro", "weighted"):
            theirs = {"auto": "macro" if columns > 2 else "binary"}.get(average, average)
            wanted = getattr(metrics, f"{name}_score")(labels, guesses, average=theirs)
            assert wanted == score(es.ClassificationScore, name, average=average)

    if len(labels.unique()) > 1:
        ranks = (
            outputs.log_softmax(1)
            if columns > 2
            else outputs[:, -1:] - outputs[:, :1] * (columns - 1)
        )
        classes = labels.unique().tolist() if columns > 2 else [1]
        for name, theirs in [
            ("auc", metrics.roc_auc_score),
            ("auprc", metrics.average_precision_score),
        ]:
            areas = [theirs(labels == c, ranks[:, c if columns > 2 else 0]) for c in classes]
            assert sum(areas) / len(areas) == score(es.ROCScore, name)

    targets = torch.randn(count, columns, generator=generator).double()
    for name, theirs in {
        "mse": metrics.mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "rmse": metrics.root_mean_squared_error,
        "r2": metrics.r2_score,
    }.items():
        assert theirs(targets, outputs) == score(es.RegressionScore, name, targets)
    if outputs.std(0).min() > 1e-9:
        pairs = (torch.stack(pair) for pair in zip(outputs.T, targets.T, strict=True))
        wanted = sum(each.corrcoef()[0, 1].item() for each in pairs) / columns
        assert wanted == score(es.RegressionScore, "pearson", targets)


def test_calculators_score_the_model_through_the_workers(build):
    wrapper, (inputs, labels) = build(network()), samples(41)
    outputs = wrapper.model(inputs).detach()
    for calculator, wanted in [
        (es.ClassificationScore(loader(41)), metrics.accuracy_score(labels, outputs.argmax(1))),
        (
            es.ROCScore(loader(41)),
            metrics.roc_auc_score(labels, outputs.softmax(1), multi_class="ovr"),
        ),
        (
            es.RegressionScore([(inputs, inputs[:, :3].softmax(1))], "MAE"),
            metrics.mean_absolute_error(inputs[:, :3].softmax(1), outputs),
        ),
    ]:
        assert calculator.calculate_score(wrapper) == pytest.approx(wanted)


def test_the_forms_of_labels():
    scores, labels = torch.rand(2, 4, 3), torch.tensor([[0, 1, -100, 2], [1, 1, 0, -100]])
    for output in (scores, scores.transpose(1, 2)):
        rows, kept = rows_of(output, labels, "")
        assert (rows.shape, kept.tolist()) == ((6, 3), [0, 1, 2, 1, 1, 0])
    assert rows_of(torch.rand(3, 3), torch.eye(3), "")[1].tolist() == [0, 1, 2]
    probabilities = Given(torch.tensor([0.2, 0.6, 0.8]), torch.tensor([0.0, 0.0, 1.0]))
    assert es.ClassificationScore([], "precision").calculate_score(probabilities) == 0.5
    assert es.ClassificationScore([], threshold=0.7).calculate_score(probabilities) == 1
    for output, target, message in [
        (torch.rand(2, 3, 3), torch.zeros(2, 3), "second axis or on its last"),
        (torch.rand(2, 3), torch.ones(2, 3), "do not sum to 1"),
        (torch.rand(2, 3), torch.tensor([0, 3]), "not from 0 to 2"),
        (torch.rand(2, 3), torch.zeros(5), "do not fit"),
    ]:
        with pytest.raises(DataError, match=message):
            rows_of(output, target, "")


def test_a_function_scores_in_evaluation_mode_and_computed_weights_are_copied(build):
    def score(model):
        assert (model.training, torch.is_grad_enabled()) == (False, False)
        return torch.tensor(1.0)

    model = network(nn.Dropout().eval())
    nn.utils.spectral_norm(model[0])(torch.zeros(1, 5).double())
    result = search(build(model), configure((score, "minimize"), es.MaxEpochs(1)))
    assert (model.training, model[1].training, result.best_model_score) == (True, False, 1.0)


def test_a_layer_that_acts_on_a_change_of_mode_is_told_when_scoring_ends(build):
    class Merging(nn.Identity):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    model = network(Merging().train())
    search(build(model), configure((lambda _: 1.0, "minimize"), es.MaxEpochs(1)))
    assert not model[1].is_merged


def test_a_file_saver_keeps_the_old_model_if_a_write_fails(tmp_path, monkeypatch):
    def fail(path):
        raise OSError(28, "No space left on device")

    saver, model = es.LocalFileModelSaver(tmp_path), network()
    with pytest.raises(CheckpointError, match="has no best model"):
        saver.load_best(model)
    saver.save("best", model.state_dict(), 0, 1.0)
    monkeypatch.setattr(files, "sync", fail)
    with pytest.raises(CheckpointError, match="No space left"):
        saver.save("best", network().state_dict(), 1, 2.0)
    assert_identical(weights_of(saver.load_best(network())), weights_of(model))
    with pytest.raises(CheckpointError, match=r"different model.*2\.weight"):
        saver.load_best(network(nn.ReLU()))
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ParallelTrainError, match="truncated or altered"):
        saver.load_best(model)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b: b.epoch_termination_conditions(es.MaxEpochs(1)).build(), "No score is set"),
        (lambda b: b.score_calculator(es.DataSetLoss([])).build(), "would never end"),
        (lambda b: b.score_calculator(lambda model: 0), "needs a direction"),
        (lambda b: b.score_calculator(es.DataSetLoss([]), "maximize"), "its own direction"),
        (lambda b: b.score_calculator(es.DataSetLoss), "Pass an instance"),
        (lambda b: b.epoch_termination_conditions(es.MaxTime(1)), "goes to iteration_"),
        (lambda b: b.iteration_termination_conditions(es.InvalidScore), "takes instances"),
        (lambda b: b.model_saver("best"), "LocalFileModelSaver"),
        (lambda b: b.evaluate_every_n_epochs(0), "at least 1"),
        (lambda b: es.EarlyStoppingParallelTrainer(b, None, []), "Call its build"),
        (lambda _: es.DataSetLoss(iter([])), "read many times"),
        (lambda _: es.ClassificationScore([], "auc"), "use ROCScore"),
        (lambda _: es.ClassificationScore([], average="macro"), "no effect"),
        (lambda _: es.MaxEpochs(0), "at least 1"),
        (lambda _: es.MaxTime(0), "above 0"),
        (lambda _: es.BestScore(math.nan), "finite number, not nan"),
    ],
)
def test_wrong_settings(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(es.EarlyStoppingConfiguration.Builder())
