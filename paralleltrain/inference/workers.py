"""The threads that answer queued requests, in the SEQUENTIAL and BATCHED modes."""

import logging
import threading
import time
from collections.abc import Sequence
from operator import methodcaller
from typing import Any

import torch
from torch import nn

from paralleltrain.inference.queue import RequestQueue
from paralleltrain.inference.replicas import Replicas
from paralleltrain.inference.requests import ClosedError, Request, timed_out

logger = logging.getLogger("paralleltrain")
#: How long callers get to wake each other, before their worker wakes those who are left.
_WAKE_SECONDS = 0.005
#: How long a finalizer waits. A thread that is inside torch when Python exits aborts the process.
_FINALIZER_SECONDS = 5.0
_RELEASE = methodcaller("release")


class Workers(Replicas):
    def __init__(
        self,
        model: nn.Module,
        devices: Sequence[torch.device],
        timeout: float,
        batch_limit: int,
        queue_limit: int,
    ) -> None:
        super().__init__(model, devices, timeout)
        self._batch_limit = batch_limit
        self._queue = RequestQueue(queue_limit)
        self._threads: list[threading.Thread] = []
        try:
            for worker in range(len(devices)):
                name = f"paralleltrain-inference-{worker}"
                thread = threading.Thread(target=self._work, args=(worker,), name=name, daemon=True)
                thread.start()
                self._threads.append(thread)
        except BaseException:
            self.abandon()
            raise

    def answer(self, request: Request) -> Any:
        seconds = self._timeout
        try:
            self._queue.put(request)
            is_answered = request.answered.acquire(True, seconds)
        except BaseException:
            self._queue.withdraw(request)
            raise
        if not is_answered:
            raise timed_out(seconds, self._queue.withdraw(request))
        if request.wake_next is not None:
            next(request.wake_next, None)
        return request.collect()

    def close(self) -> None:
        self._queue.close()
        if not self._join(self._timeout):
            logger.warning(
                "ParallelInference is closed, but its model is still running after the timeout of "
                "%g s. Its thread will end when the model returns.",
                self._timeout,
            )
        super().close()

    def abandon(self) -> None:
        self._queue.stop()
        self._join(min(self._timeout, _FINALIZER_SECONDS))

    def _join(self, seconds: float) -> bool:
        if threading.current_thread() in self._threads:
            return True
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in self._threads)

    def _work(self, worker: int) -> None:
        # Until torch is asked, a new thread's kernels ignore the caller's `set_num_threads`.
        torch.get_num_threads()
        while requests := self._queue.take(self._limit_for):
            try:
                self._get(worker).answer(requests)
            except BaseException as error:
                for request in requests:
                    request.error = error
            _wake(requests)
            del requests  # An idle worker keeps no inputs alive.

    def _limit_for(self, request: Request) -> int:
        try:
            return 1 if self._get(0).batcher.refuses(request.kind) else self._batch_limit
        except ClosedError:
            return 1


def _wake(requests: list[Request]) -> None:
    """Wake the callers in a chain, each by the one before it, and this worker last.

    Woken all at once, they would fight each other and the next forward pass for the GIL.
    """
    if len(requests) == 1:
        requests[0].answered.release()
        return
    all_woken = threading.Lock()
    all_woken.acquire()
    # A step of this iterator is one call into C, which neither Ctrl-C nor another thread can split.
    wake_next = map(_RELEASE, [*(request.answered for request in requests), all_woken])
    for request in requests:
        request.wake_next = wake_next
    next(wake_next)
    # A caller who has left, by timeout or Ctrl-C, breaks the chain.
    if not all_woken.acquire(True, _WAKE_SECONDS):
        list(wake_next)
