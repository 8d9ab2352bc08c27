"""`ModeKeys`."""


class ModeKeys:
    """What `model_fn` and `input_fn` are called for. The values are TensorFlow's."""

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"


#: The Estimator's method for each mode.
METHODS = {ModeKeys.TRAIN: "train", ModeKeys.EVAL: "evaluate", ModeKeys.PREDICT: "predict"}
