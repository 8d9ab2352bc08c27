"""TransferLearningHelper, against plain PyTorch on the whole model."""

import copy
import importlib
import pickle
import re

import pytest
import torch
import tqdm
from torch import nn
from torch.nn import functional as F

from examples import demo
from paralleltrain import DataError, ParallelTrainError, TransferLearningHelper
from paralleltrain.data import ExistingMiniBatchDataSetIterator, save_minibatches
from paralleltrain.driver import workers as driver
from tests.support import oracle
from tests.support.defaults import named_or_not, with_workers
from tests.support.helpers import (
    assert_close,
    assert_identical,
    momentum,
    network,
    samples,
    weights_of,
)

pytestmark = pytest.mark.usefixtures("one_thread")


class VGG16(nn.Module):
    """torchvision's layout with batch norm, a few channels wide."""

    def __init__(self, dropout=0.5):
        super().__init__()
        layers, width = [], 3
        for depth in (2, 2, 3, 3, 3):
            for _ in range(depth):
                layers += [nn.Conv2d(width, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True)]
                nn.init.kaiming_normal_(layers[-3].weight)
                width = 4
            layers.append(nn.MaxPool2d(2))
        self.features = nn.Sequential(*layers)
        self.avgpool = nn.AdaptiveAvgPool2d(2)
        hidden = [(nn.Linear(16, 16), nn.ReLU(True), nn.Dropout(dropout)) for _ in range(2)]
        self.classifier = nn.Sequential(*hidden[0], *hidden[1], nn.Linear(16, 3))

    def forward(self, x):
        return self.classifier(torch.flatten(self.avgpool(self.features(x)), 1))


class Residual(nn.Module):
    """Declared in another order than it runs in."""

    def __init__(self):
        super().__init__()
        self.head, self.side = nn.Linear(6, 3), nn.Linear(6, 6)
        self.inner = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6))
        self.stem = nn.Linear(5, 6)
        self.shift, self.scale = nn.Parameter(torch.rand(6)), nn.Parameter(torch.rand(6))
        self.register_buffer("offset", torch.rand(3))

    def forward(self, x, gain=None):
        count = x.size(0)
        x = self.stem(x.to(self.head.weight.dtype)) + self.shift
        x.mul_(2)
        y = self.inner(x.view(count, -1))
        y += self.side(x) * self.scale
        y[:, 0] = 1
        y = F.dropout(y if gain is None else y * gain, 0.5, self.training)
        return self.head(y.view(count, -1)) + self.offset


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        _, (hidden, _) = self.lstm(x.unsqueeze(2))
        return self.head(hidden[-1])


class Around(nn.Module):
    """Runs `code(x)` between two layers."""

    def __init__(self, code):
        super().__init__()
        self.body, self.head, self.unused = nn.Linear(5, 5), nn.Linear(5, 3), nn.Linear(1, 1)
        self.code = code

    def forward(self, x):
        return self.head(self.code(self.body(x)))


def nested():
    return nn.Sequential(nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5)), network(nn.Dropout()))


def batches_for(model, count=4):
    shape = (3, 32, 32) if isinstance(model, VGG16) else (5,)
    return [(torch.randn(4, *shape).double(), torch.randint(3, (4,))) for _ in range(count)]


def frozen_names(model):
    return {name for name, each in model.named_parameters() if not each.requires_grad}


def in_a_plain_loop(model, batches, evaluating, epochs=1):
    model.train()
    for name in evaluating:
        model.get_submodule(name).eval()
    oracle.plain_loop(model, momentum(model), batches, epochs)


def spread_step(model, batch, optimizer):
    features = batch[0] if isinstance(batch[0], tuple) else (batch[0],)
    oracle.cross_entropy_step(lambda _: model(*features), batch, optimizer)


@pytest.fixture
def warm(lender, monkeypatch):
    """Wrappers borrow their workers."""
    monkeypatch.setattr(driver, "Pool", lender)


@pytest.fixture
def transformers(monkeypatch):
    """Without the thread of its progress bars, or a connection that stays open."""
    monkeypatch.setattr(tqdm.tqdm, "monitor_interval", 0)
    yield pytest.importorskip("transformers")
    importlib.import_module("huggingface_hub").close_session()


@pytest.mark.parametrize(
    ("make", "layer", "frozen"),
    [
        (network, "0", ["0"]),
        (nested, "1.0", ["0", "1.0"]),
        (VGG16, "classifier.3", ["features", *(f"classifier.{n}" for n in range(4))]),
        (VGG16, "features.35", [f"features.{n}" for n in range(36)]),
        (Residual, "inner.1", ["stem", "shift", "inner.0", "inner.1"]),
        (Recurrent, "lstm", ["lstm"]),
    ],
)
def test_training_the_unfrozen_model_is_training_the_whole_with_its_start_frozen(
    make, layer, frozen
):
    model = make().double()
    twin, batches = copy.deepcopy(model), batches_for(model, 2)
    for name, parameter in twin.named_parameters():
        parameter.requires_grad = not any(f"{name}.".startswith(f"{each}.") for each in frozen)
    helper = TransferLearningHelper(model, layer)
    assert frozen_names(model) == frozen_names(twin)

    features, unfrozen = list(map(helper.featurize, batches)), helper.unfrozen_model()
    torch.manual_seed(1)
    oracle.plain_loop(unfrozen, momentum(unfrozen), features, 2, step=spread_step)
    torch.manual_seed(1)
    in_a_plain_loop(twin, batches, [each for each in frozen if each != "shift"], epochs=2)
    assert_identical(model.state_dict(), twin.state_dict())

    assert unfrozen.state_dict().keys() < model.state_dict().keys()
    x = helper.featurize(batches[0][0])
    again = pickle.loads(pickle.dumps(unfrozen)).eval()
    assert_identical(again(*x) if isinstance(x, tuple) else again(x), twin.eval()(batches[0][0]))


@named_or_not
def test_by_default_it_is_a_plain_loop_on_the_whole_model(warm, tmp_path, workers):
    model = VGG16(dropout=0).double()
    helper, batches = TransferLearningHelper(model, "features.35"), batches_for(model)
    twin = copy.deepcopy(model)
    save_minibatches(map(helper.featurize, batches), tmp_path)
    features = ExistingMiniBatchDataSetIterator(tmp_path)
    result = helper.fit_featurized(
        features,
        2,
        optimizer=momentum,
        loss=F.cross_entropy,
        configure=with_workers(workers),
        validation=features,
    )
    in_a_plain_loop(twin, batches, [f"features.{n}" for n in range(36)], epochs=2)
    assert_close(model.state_dict(), twin.state_dict())
    assert (result.samples, "val_loss" in result.history[-1]) == (32, True)
    assert (result.fallback, result.bytes_sent > 0) == (None, bool(workers))


def test_two_workers_on_the_unfrozen_model_train_the_whole(build):
    model = VGG16(dropout=0).double()
    helper, batches = TransferLearningHelper(model, "features.35"), batches_for(model)
    simulation = oracle.Simulation(model, momentum, workers=2)
    for replica in simulation.models:
        replica.features[:36].eval()
    build(helper.unfrozen_model(), optimizer=momentum).fit(map(helper.featurize, batches))
    assert_close(model.state_dict(), simulation.run(batches).model.state_dict())


def test_featurizing_changes_nothing_and_keeps_the_labels():
    model = nested().double()
    model[0][0].eval()
    model[1][3].eval()
    model[0][0].weight.grad = torch.ones(5, 5).double()
    helper = TransferLearningHelper(model, "1.1")
    before, modes = weights_of(model), [each.training for each in model.modules()]
    x, y = samples(6)
    features, labels = helper.featurize([x.requires_grad_(), y])
    assert labels is y
    assert not features.requires_grad
    assert model[0][0].weight.grad is None
    assert [each.training for each in model.modules()] == modes
    assert_identical(model.state_dict(), before)
    assert_identical(features, model.eval()[1][0](model[0](x)))
    assert_identical(helper.featurize({"input": x.detach().numpy(), "labels": y}), (features, y))
    assert_identical(helper.featurize(x.detach().flip(0).numpy()[::-1]), features)


def test_only_what_is_needed_crosses_the_cut():
    x = torch.ones(2, 5)
    features = TransferLearningHelper(Residual(), "inner").featurize(x)
    assert [each.shape for each in features] == [(2, 5, 0), (2, 6), (2, 6)]
    flattening = Around(lambda x: x.view(x.size(0), -1) + x[:, :1])
    assert TransferLearningHelper(flattening, "body").featurize(x).shape == (2, 5)


def test_further_inputs_are_named():
    model, (x, y) = Residual().double().eval(), samples(6)
    with pytest.raises(DataError, match=r"inputs \['x'\].*gain.*inputs="):
        TransferLearningHelper(model, "stem").featurize({"x": x, "gain": x[:, :1]})
    helper = TransferLearningHelper(model, "stem", inputs=["x", "gain"])
    features, _ = helper.featurize(((x, x[:, :1]), y))
    assert_identical(helper.unfrozen_model()(*features), model(x, x[:, :1]))


def test_frozen_layers_are_detected_and_the_cut_can_move_on(capsys):
    model = VGG16()
    model.features.requires_grad_(False)
    model.classifier[3].requires_grad_(False)
    frozen, x = frozen_names(model), torch.randn(2, 3, 32, 32)
    helper = TransferLearningHelper(model)
    assert (frozen_names(model), helper.featurize(x).shape) == (frozen, (2, 4, 1, 1))
    with pytest.raises(ValueError, match="nothing is left to train"):
        helper.freeze("classifier.6")
    assert frozen_names(model) == frozen
    assert helper.freeze("classifier.1").featurize(x).shape == (2, 16)
    assert helper.summary().trainable == 16 * 3 + 3
    assert "after features, classifier.1" in capsys.readouterr().out


def hooked():
    model = nested()
    model[1].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "names", "words"),
    [
        (network, [], "does not begin with frozen layers"),
        (VGG16, ["feature"], "Did you mean 'features'"),
        (network, ["2"], "nothing is left to train"),
        (hooked, ["1.0"], "through '1', whose hooks"),
        (lambda: Around(lambda x: x), ["unused"], "never calls 'unused'"),
        (lambda: Around(lambda x: x + torch.rand(5)), ["body"], "random numbers"),
        (
            lambda: nn.Sequential(Around(lambda x: x if x.sum() > 0 else -x), nn.Linear(3, 3)),
            ["0.body"],
            "branches on a tensor.*Freeze '0' as a whole",
        ),
        (lambda: nn.Sequential(*[nn.BatchNorm1d(5), nn.Linear(5, 5)] * 2, network()), "1", "both"),
    ],
)
def test_a_model_that_cannot_be_cut_is_refused_and_left_alone(make, names, words):
    model = make()
    with pytest.raises(ValueError, match=words):
        TransferLearningHelper(model, *names)
    assert not frozen_names(model)


@pytest.mark.parametrize(
    ("mistake", "error", "cause"),
    [
        (lambda m: TransferLearningHelper(m.state_dict(), "0"), TypeError, "torch.nn.Module"),
        (lambda m: TransferLearningHelper(m, 0), TypeError, "name takes a string"),
        (lambda m: TransferLearningHelper(m, "0", inputs="input"), TypeError, "a list of names"),
        (lambda m: TransferLearningHelper(m, "0", inputs=[]), ValueError, "at least one"),
        (lambda m: TransferLearningHelper(nn.ModuleList(m), "0"), ValueError, "no forward method"),
    ],
)
def test_a_wrong_argument_freezes_nothing(mistake, error, cause):
    model = network()
    with pytest.raises(error, match=cause):
        mistake(model)
    assert not frozen_names(model)


def test_a_cut_that_would_compute_something_else_is_noticed():
    model = Around(lambda x: -x if isinstance(x, torch.Tensor) else x)
    with pytest.raises(ParallelTrainError, match="do not give the output of the whole"):
        TransferLearningHelper(model, "body").featurize(torch.ones(2, 5))


def test_misuse_is_explained():
    model = network()
    helper = TransferLearningHelper(model, "0")
    with pytest.raises(DataError, match=r"map\(helper.featurize"):
        helper.featurize(iter([samples(4)]))
    inputs, labels = samples(4)
    with pytest.raises(DataError, match="one of 2 input"):
        helper.featurize(((inputs, inputs), labels))
    with pytest.raises(TypeError, match="at least one layer"):
        helper.freeze()
    with pytest.raises(TypeError, match=r"'workers'.*configure"):
        helper.fit_featurized([], optimizer=momentum, workers=2)
    with pytest.raises(ValueError, match=r"unfrozen_model\(\).parameters"):
        helper.fit_featurized([], optimizer=momentum(model))
    with pytest.raises(ValueError, match=r"takes \['input'\]"):
        TransferLearningHelper(model, "0", inputs=["x"])
    model[2] = nn.Linear(8, 2)
    with pytest.raises(ParallelTrainError, match=r"2\.weight was replaced"):
        helper.unfrozen_model()


@pytest.mark.parametrize(
    "layer",
    ["resnet.pooler", "resnet.encoder.stages.0", "resnet.encoder.stages.1.layers.0.layer.0"],
)
def test_a_transformers_resnet_is_trained_in_place_and_saved(layer, transformers, tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    model, x = transformers.ResNetForImageClassification(config), torch.randn(4, 3, 16, 16)
    before = model.eval()(x).logits
    helper = TransferLearningHelper(model, layer)
    features, labels = helper.featurize({"pixel_values": x, "labels": torch.tensor([0, 1, 1, 0])})
    # Only a cut inside a block has a skip connection across it.
    features = features if layer.endswith("layer.0") else (features,)
    unfrozen = helper.unfrozen_model()
    F.cross_entropy(unfrozen.train()(*features).logits, labels).backward()
    momentum(unfrozen).step()
    model.save_pretrained(tmp_path)
    after = type(model).from_pretrained(tmp_path)(x).logits
    # Weights that lie in a mapped file are aligned otherwise, and so may round otherwise.
    torch.testing.assert_close(after, unfrozen.eval()(*features).logits, rtol=0, atol=1e-6)
    assert not torch.allclose(after, before, atol=1e-3)


@pytest.mark.usefixtures("warm", "transformers", "hub")
def test_the_example_learns(monkeypatch, capsys):
    example = importlib.import_module("examples.transfer_learning")
    try:
        model = example.load_model()
    except OSError as error:
        pytest.skip(f"{example.MODEL} cannot be downloaded: {error}")
    monkeypatch.setattr(example, "load_model", lambda: model)
    images = (torch.arange(32) % 2).view(-1, 1, 1, 1) * torch.eye(8) * 3 - 0.8
    data = torch.utils.data.TensorDataset(images, torch.arange(32) % 2)
    monkeypatch.setattr(demo, "load_data", lambda *_, **__: ("two patterns", data, data))
    monkeypatch.setenv("PARALLELTRAIN_THREADS_PER_WORKER", "1")
    monkeypatch.setenv("PARALLELTRAIN_DEVICES", "cpu")
    example.main(["--train", "8", "--test", "4", "--side", "32", "--epochs", "5"])
    assert re.search(r"full model: 100.00% on 4 images", capsys.readouterr().out)


def test_a_number_that_the_cut_forward_reads_may_change():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.temperature = nn.Linear(4, 4), nn.Linear(4, 2), 1.0

        def forward(self, inputs):
            return self.head(self.body(inputs)) / self.temperature

    model, inputs = Tempered(), torch.randn(3, 4)
    features = (helper := TransferLearningHelper(model, "body")).featurize(inputs)
    model.temperature = 4.0
    torch.testing.assert_close(helper.unfrozen_model()(features), model(inputs))
