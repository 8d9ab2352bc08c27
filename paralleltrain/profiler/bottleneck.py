"""Naming what takes the most time, with advice that fits where and how the batches trained."""

from collections.abc import Mapping, Sequence

# Below this share of the time, removing an overhead would hardly be noticed.
_NOTABLE_SHARE = 0.15

_COMPUTING = "computing"
_CAUSES = {
    "data": "waiting for data",
    "exchange": "the exchange",
    "encoding": "the sync rule's encoding",
    "waiting": "waiting for other workers",
    "caller": "waiting for listeners, validation, checkpoints and the ends of epochs",
    "optimizer": "the optimizer",
    _COMPUTING: "the model's own forward and backward",
}
_FREE_CORES = "keep workers times threads_per_worker within the free cores"
_ADVICE = {
    "data": "Make batches cheaper to load: all workers load from a map-style DataLoader at once, "
    "and tensors in memory load fastest. If loading is slow only at times, raise prefetch_buffer",
    "exchange": "Raise averaging_frequency",
    "encoding": "Raise averaging_frequency",
    "waiting": f"Raise averaging_frequency, even out the batches' sizes, and {_FREE_CORES}",
    "caller": "Set needs_weights = False or every_batches on listeners with on_round_end, and "
    "validate or save less often",
    "optimizer": "Raise the batch size, or give the optimizer fused=True",
    _COMPUTING: "Raise workers or threads_per_worker if cores or GPUs are idle",
}
_SYNCHRONOUS_ADVICE = {
    "exchange": "Raise the batch size, or use fewer workers with more threads each. Averaging "
    "exchanges less, but changes the result",
    "waiting": f"Raise the batch size or use fewer workers, and {_FREE_CORES}",
}
_IN_PROCESS_ADVICE = {
    "data": "Make batches cheaper to load, or give the DataLoader num_workers",
    "caller": "Raise every_batches on listeners with on_round_end, and validate or save less often",
    _COMPUTING: "These batches trained in your own process. To time workers, name workers(n), or "
    "let tune compare them",
}


def bottleneck(
    workers: Sequence[Mapping[str, float]],
    *,
    is_synchronous: bool,
    in_process: bool,
    fallback: str | None,
) -> str:
    """`workers` has each one's seconds by phase."""
    whole = sum(sum(own.values()) for own in workers)

    def share(cause: str) -> float:
        phases = ("forward", "backward") if cause == _COMPUTING else (cause,)
        return sum(own[name] for own in workers for name in phases) / whole

    cause = max((each for each in _CAUSES if each != _COMPUTING), key=share)
    if share(cause) < min(_NOTABLE_SHARE, share(_COMPUTING)):
        cause = _COMPUTING
    advice = _ADVICE | (_SYNCHRONOUS_ADVICE if is_synchronous else {})
    advice |= _IN_PROCESS_ADVICE if in_process else {}
    time = "the time" if in_process else "the workers' time"
    sentences = [f"The bottleneck is {_CAUSES[cause]}, at {share(cause):.0%} of {time}."]
    if fallback is None or cause != _COMPUTING:
        sentences.append(f"{advice[cause]}.")
    if fallback is not None:
        sentences.append(f"The job trains in your own process, without workers. {fallback}")
    return " ".join(sentences)
