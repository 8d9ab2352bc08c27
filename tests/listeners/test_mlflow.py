"""`MLflowListener` with the real client, and through it what all trackers share."""

import contextlib
import importlib
import math
import sys
import threading

import pytest

from paralleltrain import ParallelTrainError, session
from paralleltrain.listeners import MLflowListener
from paralleltrain.listeners.trackers import delivery
from tests.support import offline
from tests.support.helpers import adam, listener, loader, network
from tests.support.oracle import plain_loop
from tests.support.services import Service


@pytest.fixture(scope="module")
def mlflow():
    return importlib.import_module("mlflow")


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    pytest.importorskip("sqlalchemy", reason="The server needs all of mlflow, not mlflow-skinny.")
    with contextlib.closing(Service("mlflow", tmp_path_factory.mktemp("mlflow"))) as service:
        yield service


@pytest.fixture
def server(_server):
    yield _server
    _server.disturb()


@pytest.fixture(autouse=True)
def client(request, mlflow, monkeypatch, tmp_path):
    """For the server if the test asks for that, which takes long to start, and else for files."""
    has_server = "server" in request.fixturenames
    uri = request.getfixturevalue("server").url if has_server else (tmp_path / "mlruns").as_uri()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(delivery, "PAUSE_SECONDS", 0.01)
    return mlflow.MlflowClient(uri)


def curve(client, run, name):
    return sorted((each.step, each.value) for each in client.get_metric_history(run, name))


def steps(client, run, name="round/loss"):
    return [step for step, _ in curve(client, run, name)]


def status(client, run):
    return client.get_run(run).info.status


def raising(error, at):
    def hook(event):
        if event.batches == at:
            raise error

    return listener(on_round_end=hook)


def check_resuming(build, client, folder, caplog):
    def fit(model, epochs, rate):
        tracker = MLflowListener("digits", run_name="a", params={"lr": rate}, every_batches=1)
        during = listener(on_epoch_end=lambda _: seen.append(status(client, tracker.run_id)))
        options = {"optimizer": adam, "checkpoints": folder, "listeners": (tracker, during)}
        with build(model, **options) as wrapper:
            return wrapper.fit(
                loader(12), epochs, validation=loader(8), resume=True
            ), tracker.run_id

    model, twin, seen = network(), network(), []
    twin.load_state_dict(model.state_dict())
    losses = plain_loop(twin, adam(twin), loader(12), 2)
    _, first = fit(model, 1, 0.01)
    assert status(client, first) == "FINISHED"
    result, second = fit(network(), 2, 0.02)
    (run,) = client.search_runs(client.get_experiment_by_name("digits").experiment_id)
    assert first == second == run.info.run_id
    assert (seen, run.info.status, run.info.run_name) == (["RUNNING"] * 2, "FINISHED", "a")
    assert run.data.params == {"lr": "0.01"}
    assert "first value of lr" in caplog.text
    assert dict(curve(client, first, "round/loss")) == pytest.approx(dict(enumerate(losses, 1)))
    scores = [(3 * (n + 1), each["val_loss"]) for n, each in enumerate(result.history)]
    assert curve(client, first, "epoch/val_loss") == scores

    client.delete_run(first)
    assert fit(network(), 3, 0.02)[1] != first
    assert f"earlier figures are in the run {first}" in caplog.text


def test_a_resumed_fit_goes_on_in_the_same_run(here, client, tmp_path, caplog):
    check_resuming(here, client, tmp_path / "run", caplog)


@pytest.mark.slow
def test_the_same_holds_on_workers_with_a_server(synchronous, client, server, tmp_path, caplog):
    check_resuming(synchronous, client, tmp_path / "run", caplog)


def test_a_run_that_the_user_has_started_is_used_and_left_open(here, mlflow, client, caplog):
    tracker = MLflowListener(run_name="unused", tags={"kind": 1}, every_batches=2)
    with mlflow.start_run() as active:
        wrapper, run = here(network(), listeners=(tracker, raising(KeyError(), 5))), active.info
        wrapper.fit(loader(16))
        with pytest.raises(KeyError):
            wrapper.fit(loader(40))
        assert (tracker.run_id, status(client, run.run_id)) == (run.run_id, "RUNNING")
    assert steps(client, run.run_id) == [2, 4, 6, 8]
    assert client.get_run(run.run_id).data.tags["kind"] == "1"
    assert "run_name cannot apply" in caplog.text


@pytest.mark.parametrize(("error", "state"), [(KeyError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_a_fit_that_raises_ends_its_run_and_the_next_reopens_it(here, client, error, state):
    tracker = MLflowListener(every_batches=1)
    wrapper = here(network(), listeners=(tracker, raising(error(), 2)))
    with pytest.raises(error):
        wrapper.fit(loader(12))
    run = tracker.run_id
    assert (status(client, run), steps(client, run)) == (state, [1, 2])
    wrapper.fit(loader(4))
    assert (status(client, run), steps(client, run)) == ("FINISHED", [1, 2, 3])
    here(network(), listeners=tracker).fit(loader(4))
    assert tracker.run_id != run


@pytest.mark.parametrize("answer", [None, 503])
@pytest.mark.slow
def test_training_goes_on_while_the_server_is_silent_or_failing(here, client, server, answer):
    def hold_until_the_end(event):
        if event.batches == 1:
            server.disturb("log-batch", answer)
        elif event.batches == 2:
            server.await_disturbed()
        elif event.batches == 10:
            seen.append(steps(client, tracker.run_id))
            server.disturb()

    tracker, seen = MLflowListener(every_batches=1), []
    here(network(), listeners=(listener(on_round_end=hold_until_the_end), tracker)).fit(loader(40))
    assert seen == [[]]
    assert steps(client, tracker.run_id) == list(range(1, 11))


@pytest.mark.slow
def test_a_fit_waits_only_so_long_and_its_figures_follow(here, client, server, caplog):
    tracker = MLflowListener(every_batches=1, timeout=0.05)
    wrapper = here(network(), listeners=tracker)
    server.disturb("mlflow")
    assert [wrapper.fit(loader(8)).batches for _ in range(2)] == [2, 2]
    assert "has not reached its server" in caplog.text
    assert "3 record(s) are unsent" in caplog.text
    server.disturb()
    for thread in threading.enumerate():
        if thread.name == "paralleltrain-tracker":
            thread.join()
    assert steps(client, tracker.run_id) == [1, 2, 3, 4]
    assert status(client, tracker.run_id) == "FINISHED"


@pytest.mark.slow
def test_a_refusal_is_raised_before_training_and_logged_after(here, client, server, caplog):
    tracker = MLflowListener(every_batches=1)
    refusing = listener(on_fit_start=lambda _: server.disturb("log-batch", 400))
    wrapper = here(network(), listeners=(tracker, refusing))
    server.disturb("create", 401)
    with pytest.raises(ParallelTrainError, match=r"could not start its run.*401"):
        wrapper.fit(loader(8))
    server.disturb()
    assert wrapper.fit(loader(8)).batches == 2
    assert "has lost 3 record(s)" in caplog.text
    assert status(client, tracker.run_id) == "FINISHED"


@pytest.mark.slow
def test_a_password_in_the_uri_is_not_shown(here, client, server, caplog, capsys):
    for address in (offline.NOWHERE, server.url):
        uri = address.replace("//", "//me:hunter2@")
        tracker = MLflowListener(tracking_uri=uri, timeout=0.2 if address != server.url else 30)
        here(network(), listeners=tracker).fit(loader(4))
    assert status(client, tracker.run_id) == "FINISHED"
    assert "will try again" in caplog.text
    assert "hunter2" not in caplog.text + "".join(capsys.readouterr())


def test_a_session_logs_its_test_score_and_odd_figures_arrive(client):
    model, (x, y), tracker = network(), loader(8).dataset.tensors, MLflowListener()
    trainer = session.Trainer(model, session_loss, adam(model), [tracker])
    source = session.MinibatchSource({"x": x, "y": y}, 1)
    scoring = session.TestConfig(session.MinibatchSource({"x": x, "y": y}, 1))
    streams = {"x": "x", "labels": "y"}
    result = session.training_session(trainer, source, 4, streams, test_config=scoring).train()
    assert curve(client, tracker.run_id, "test/loss") == [(2, result.test_error)]
    tracker.write_figures("own", {"recall@5": math.nan}, 7)
    assert steps(client, tracker.run_id, "own/recall_5") == [7]
    assert status(client, tracker.run_id) == "FINISHED"


def test_leaving_an_iteration_finishes_the_run(here, client):
    wrapper = here(network(), listeners=(tracker := MLflowListener(every_batches=1)))
    for event in wrapper.iterate(loader(40)):
        if event.batches == 2:
            break
    assert (status(client, tracker.run_id), steps(client, tracker.run_id)) == ("FINISHED", [1, 2])


def test_periods_can_be_in_steps(here, client):
    wrapper = here(network(), accumulate=2, listeners=(tracker := MLflowListener(every_steps=2)))
    result = wrapper.fit(loader(32), validation=loader(4), validate_every_steps=3)
    assert steps(client, tracker.run_id) == [4, 8]
    scores = curve(client, tracker.run_id, "validation/val_loss")
    assert scores == [(6, result.validations[0]["val_loss"])]


def test_a_listener_that_fails_hides_neither_the_error_nor_the_runs_end(here, client, caplog):
    failing = listener(on_fit_end=lambda event: {}[0], on_fit_error=lambda event, error: 1 / 0)
    with pytest.raises(KeyError):
        here(network(), listeners=(failing, tracker := MLflowListener())).fit(loader(4))
    assert status(client, tracker.run_id) == "FAILED"
    assert "ZeroDivisionError" in caplog.text


def session_loss(output, y):
    return (output[:, 0] - y).square().mean()


def test_wrong_use_is_named(monkeypatch):
    for options in ({"params": ["lr"]}, {"timeout": 0}, {"run_name": 1}, {"every_batches": 0}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            MLflowListener(**options)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ImportError, match=r"paralleltrain\[mlflow\]"):
        MLflowListener()
