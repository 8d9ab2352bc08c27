"""Short ways to configure and run early stopping."""

from paralleltrain import earlystopping as es
from tests.support.helpers import loader


def configure(calculator, *conditions, **settings):
    builder = es.EarlyStoppingConfiguration.Builder()
    builder.score_calculator(*calculator if isinstance(calculator, tuple) else [calculator])
    for each in conditions:
        is_epoch = isinstance(each, es.EpochTerminationCondition)
        getattr(builder, f"{'epoch' if is_epoch else 'iteration'}_termination_conditions")(each)
    for name, value in settings.items():
        getattr(builder, name)(value)
    return builder.build()


def search(wrapper, config, data=None, **arguments):
    return es.EarlyStoppingParallelTrainer(config, wrapper, data or loader(16)).fit(**arguments)
