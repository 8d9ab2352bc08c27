"""The training modes that the tests of embedding tables run in."""

from paralleltrain import TrainingMode, sync
from tests.support import recommender as rec

SHARED = {"training_mode": TrainingMode.SHARED_GRADIENTS}
MODES = {
    "averaging": {},
    "own optimizers": {"average_updaters": False},
    "top k": SHARED,
    "encoded": {**SHARED, "gradients_accumulator": sync.EncodedGradientsAccumulator()},
    "one bit": {**SHARED, "gradients_accumulator": sync.OneBitAccumulator()},
    "outer": {"outer_optimizer": sync.OuterNesterov(overlap=True), "averaging_frequency": 2},
    "warm start": {"warm_start": 4},
}


def trained(wrapper):
    return rec.state_of(wrapper.model, wrapper.optimizer)
