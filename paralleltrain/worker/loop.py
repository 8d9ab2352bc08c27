"""A worker process: it carries out the driver's commands, in order, until told to exit."""

import contextlib
import ctypes
import gc
import importlib
import itertools
import os
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import zmq

from paralleltrain.diagnostics.timing import PhaseTimer
from paralleltrain.embeddings.access import Access, Store
from paralleltrain.errors import DataError, NotFiniteError, NotSplitError
from paralleltrain.input.indices import Fetcher
from paralleltrain.job.job import Job
from paralleltrain.protocol import messages
from paralleltrain.protocol.control_block import ControlBlock
from paralleltrain.protocol.object_store import ObjectRef
from paralleltrain.serialization.variables import Variables
from paralleltrain.sync.averaging import compile_mean
from paralleltrain.system.shared_memory import Block
from paralleltrain.transport import messaging
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.tcp import CutOff
from paralleltrain.worker.connection import DriverConnection
from paralleltrain.worker.embeddings.setup import open_store, prepare_lookups
from paralleltrain.worker.inputs import StepInputs, WorkerForks
from paralleltrain.worker.output import Output
from paralleltrain.worker.peers import Peers, is_in_background
from paralleltrain.worker.replica import Replica
from paralleltrain.worker.splitting.trial import raised_on_a_part
from paralleltrain.worker.task import Loan, RunningTask
from paralleltrain.worker.workspace import Workspace

# The driver kills a failed worker as soon as it has the report.
_REPORT_SECONDS = 60
_TRAINING = (messages.LoadTraining, messages.LoadDataset, messages.Step, messages.EndRound)


class _Disbanded(BaseException):
    """Ends a wait for peers, also from inside a user's step that catches exceptions."""


class Worker:
    def __init__(self, launch: messages.Launch) -> None:
        self._launch = launch
        for fd in itertools.chain((launch.parent_fd, launch.file, launch.store), *launch.doorbells):
            os.set_inheritable(fd, False)
        self._device = torch.device(launch.device)
        self._status = ControlBlock(
            launch.file, Block(*launch.control_block), launch.slots
        ).statuses[launch.slot]
        self._context = zmq.Context()
        self._connection = DriverConnection(
            self._context, launch, self._status, self._beat, self._wait_for_peers
        )
        self._output = Output(self._connection.send)
        self._variables = Variables("data", "training", "task data", "task")
        self._timer = PhaseTimer(self._device)
        self._peers = Peers(launch, self._context, self._status, self._wait_for_peers)
        self._workspace: Workspace | None = None
        #: It has dropped out of an exchange, and skips its commands up to LeaveGroup.
        self._is_cut_off = False
        self._own_path = launch.search_path if launch.store != launch.file else None
        self._has_kernels = self._is_exact = False
        self._kernels = contextlib.ExitStack()
        self._replica: Replica | None = None
        self._fetcher: Fetcher | None = None
        self._forks = WorkerForks(self._device)
        self._task: RunningTask | None = None
        self._loan = Loan()
        #: Of placed tables: for training, and for a task.
        self._stores: dict[str, Store] = {}
        #: Those of the step that is running.
        self._inputs: StepInputs | None = None

    def serve(self, on_connected: Callable[[], None]) -> None:
        try:
            self._start()
            on_connected()
            self._connection.send(messages.READY)
            self._run_commands()
        except BaseException as error:
            summary = "".join(traceback.format_exception_only(error)).strip()
            causes = {DataError: messages.BAD_DATA, NotFiniteError: messages.DIVERGED}
            cause = next(
                (c for kind, c in causes.items() if isinstance(error, kind)), messages.RAISED
            )
            report = (summary if cause == messages.RAISED else str(error), traceback.format_exc())
            printable = (text.encode(errors="replace").decode() for text in report)
            position = None if self._inputs is None else self._inputs.position
            if isinstance(error, NotFiniteError) and position is None and self._replica:
                position = self._replica.suspect
            self._connection.send(messages.FAILED, *printable, cause, position)
            time.sleep(_REPORT_SECONDS)
        finally:
            self._close_stores("training", "task")
            self._peers.leave()
            messaging.destroy(self._context)

    def _run_commands(self) -> None:
        handlers: dict[type, Callable[[Any], None]] = {
            messages.Step: self._step,
            messages.EndRound: self._end_round,
            messages.EndSegment: self._end_segment,
            messages.CheckReplica: self._check_replica,
            messages.UpdateReplica: self._update_replica,
            messages.LoadTraining: self._load_training,
            messages.LoadDataset: self._load_dataset,
            messages.RestoreCoverage: self._restore_coverage,
            messages.BeginProfile: self._begin_profile,
            messages.EndProfile: self._end_profile,
            messages.BeginTask: self._begin_task,
            messages.EndTask: self._end_task,
            messages.Unload: self._unload,
            messages.JoinGroup: self._meet_and_answer,
            messages.Listen: self._listen,
            messages.Connect: self._connect,
            messages.LeaveGroup: self._leave,
        }
        while type(command := self._connection.next_command()) is not messages.Exit:
            self._status.beat()
            is_skipping = self._status.is_disbanded or self._is_cut_off
            if is_skipping and type(command) is not messages.LeaveGroup:
                continue
            try:
                self._carry_out(handlers[type(command)], command)
            except (_Disbanded, CutOff, NotSplitError) as ending:
                position = self._status.position
                self._inputs = self._status.position = None
                self._is_cut_off = True
                if isinstance(ending, CutOff):
                    self._connection.send(messages.CUT_OFF, ending.peer)
                elif isinstance(ending, NotSplitError):
                    reason = ending.reason.encode(errors="replace").decode()
                    self._connection.send(messages.NOT_SPLIT, reason, ending.cause, position)

    def _carry_out(self, handler: Callable[[Any], None], command: Any) -> None:
        """In the synchronous mode, the driver gets to try what fails here."""
        try:
            handler(command)
        except NotSplitError:
            self._peers.raise_if_spoiled()
            raise
        except Exception as error:
            if not isinstance(error, ConnectionError):
                self._peers.raise_if_spoiled()
            is_training = self._task is None and type(command) in _TRAINING
            if not (self._is_exact and is_training) or isinstance(error, NotFiniteError | CutOff):
                raise
            reason = raised_on_a_part(error)
            if type(command) is not messages.Step:
                reason = f"The job cannot be set up on a worker: {type(error).__name__}: {error}"
            raise NotSplitError(reason, NotSplitError.RAISED) from error

    def _start(self) -> None:
        launch = self._launch
        torch.set_num_threads(launch.threads)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_device(self._device)
            torch.empty(1, device=self._device)  # Its context, too, is part of starting.
        if not launch.endpoints:
            shutil.rmtree(launch.folder, ignore_errors=True)
            self._preload()
        # The imports' objects live for good; a full collection of them would stall every worker.
        gc.freeze()
        gc.enable()
        if launch.endpoints:
            self._meet(
                messages.JoinGroup(list(range(launch.slots)), launch.folder, launch.endpoints)
            )

    def _preload(self) -> None:
        compile_mean()
        for name in self._launch.preload:
            with contextlib.suppress(Exception):  # It travels by value.
                importlib.import_module(name)

    def _meet(self, command: messages.JoinGroup) -> None:
        self._make_workspace(self._peers.meet(command), self._launch.flat_buffers_on_device)

    def _meet_and_answer(self, command: messages.JoinGroup) -> None:
        self._meet(command)
        self._connection.send(messages.DONE, None)

    def _listen(self, command: messages.Listen) -> None:
        self._connection.send(messages.DONE, self._peers.listen(command))

    def _connect(self, command: messages.Connect) -> None:
        self._make_workspace(self._peers.connect(command), command.flat_buffers_on_device)
        self._connection.send(messages.DONE, None)

    def _make_workspace(self, collective: Collective, on_device: bool) -> None:
        device = self._device if on_device else None
        self._workspace = Workspace(self._launch.store, collective, device)

    def _leave(self, _: messages.LeaveGroup) -> None:
        if self._replica is not None:
            with contextlib.suppress(_Disbanded, CutOff):
                self._replica.synchronize()
            self._replica.rounds.send_recent()
        self._task, self._is_cut_off = None, False
        self._drop_training()
        self._peers.leave()
        self._connection.send(messages.LEFT)

    def _beat(self) -> None:
        # An exchange in the background must not make a hung step look alive.
        # A backward pass on a device runs on a thread of autograd's, and counts.
        if not is_in_background():
            self._status.beat()

    def _wait_for_peers(self) -> None:
        self._beat()
        if self._status.is_disbanded:
            raise _Disbanded

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """Unpickling may import large libraries, so it gets the deadline of a start."""
        with self._status.loading():
            importlib.invalidate_caches()
            yield

    def _open(self, ref: ObjectRef, use: str) -> Any:
        with self._variables.opening(use):
            return ref.open(self._launch.store)[0]

    def _load_training(self, command: messages.LoadTraining) -> None:
        self._forks.end("training")
        with self._loading():
            self._is_exact = command.memory is not None
            self._drop_replica()
            command.runtime_env.apply(self._own_path)
            # Some imports keep their callers' frames for good, so this one must hold no replica.
            self._load_for_good(command.slow_imports)
            if self._workspace is not None and self._workspace.device is not None:
                self._peers.connect_devices()
            self._replica = self._new_replica(command)

    def _drop_replica(self) -> None:
        if self._replica is not None:
            self._replica.close()
        self._replica = None
        self._variables.drop("training")
        if self._workspace is not None and self._workspace.device is not None:
            self._workspace.use(())
        gc.collect()  # A replica is in cycles, and would keep its memory beside the next one.

    def _new_replica(self, command: messages.LoadTraining) -> Replica:
        assert self._workspace is not None
        with self._variables.opening("training"):
            spec, aliased = command.ref.open(self._launch.store)
        _survive_sigterm(command.is_checkpointed)
        self._choose_kernels(spec.job)
        return Replica(
            spec,
            aliased,
            self._variables.values("training"),
            self._open_store("training", command.tables),
            command.memory,
            self._device,
            self._workspace,
            self._connection,
            self._status,
            self._timer,
        )

    def _choose_kernels(self, job: Job) -> None:
        self._kernels.close()
        self._kernels.enter_context(job.fast_kernels(self._device))

    def _check_replica(self, _: messages.CheckReplica) -> None:
        with self._status.loading():
            is_reusable = self._replica is not None and self._replica.is_reusable()
        self._connection.send(messages.DONE, is_reusable)

    def _update_replica(self, command: messages.UpdateReplica) -> None:
        self._forks.end("training")
        assert self._replica is not None
        with self._status.loading():
            command.runtime_env.apply(self._own_path)
            _survive_sigterm(command.is_checkpointed)
            self._replica.update(command.ref.open(self._launch.store)[0])

    def _load_for_good(self, modules: list[str]) -> None:
        """As at the start, the collector has nothing to find among imports and numba's tables."""
        if self._has_kernels and all(name in sys.modules for name in modules):
            return
        gc.disable()
        try:
            for name in modules:
                importlib.import_module(name)
            compile_mean()
            self._has_kernels = True
            gc.freeze()
        finally:
            gc.enable()

    def _open_store(self, use: str, access: Access | None) -> Store | None:
        self._close_stores(use)
        if access is not None:
            self._stores[use] = open_store(access, self._launch, self._peers, self._wait_for_peers)
        return self._stores.get(use)

    def _close_stores(self, *uses: str) -> None:
        for use in self._stores.keys() & uses:
            self._stores.pop(use).close()

    def _restore_coverage(self, command: messages.RestoreCoverage) -> None:
        assert self._replica is not None
        self._replica.findings.coverage.restore(command.encoded)

    def _load_dataset(self, command: messages.LoadDataset) -> None:
        with self._loading():
            self._fetcher = None
            self._fetcher = self._open(command.ref, "data")
            self._forks.serve("training", self._fetcher)

    def _step(self, step: messages.Step) -> None:
        group = self._peers.collective
        assert group is not None
        self._connection.is_quiet = group.rank > 0 and self._is_exact and self._task is None
        self._status.position = step.position
        use, part = "training" if self._task is None else "task", (group.rank, group.size)
        inputs = self._inputs = self._forks.inputs(use, step, part, self._connection.next_steps)
        self._output.begin(step.seed)
        try:
            if self._task is not None:
                is_followed = bool(self._connection.next_steps(1))
                for position, results in self._task.run(inputs, is_followed):
                    self._connection.add_result(position, results)
            elif self._replica is not None and not self._replica.rounds.stopped:
                self._timer.begin_step(step.timed)
                if step.settings:
                    self._replica.apply_settings(step.settings)
                self._replica.train_on(inputs, self._fetcher)
        finally:
            self._output.end()
        self._inputs = self._status.position = None

    def _end_round(self, command: messages.EndRound) -> None:
        if self._replica is not None and not self._replica.rounds.stopped:
            self._replica.end_round(command)

    def _end_segment(self, command: messages.EndSegment) -> None:
        result = self._replica and list(self._replica.end_segment(command.audit))
        self._connection.send(messages.DONE, result)

    def _begin_profile(self, command: messages.BeginProfile) -> None:
        with self._loading():
            self._timer.begin(*command)

    def _end_profile(self, _: messages.EndProfile) -> None:
        with self._loading():
            self._connection.send(messages.DONE, self._timer.end())

    def _begin_task(self, command: messages.BeginTask) -> None:
        with self._loading():
            self._timer.pause_operators()
            command.runtime_env.apply(self._own_path)
            if command.drops_replica:
                self._drop_replica()
            self._loan = Loan(self._replica.job if self._replica else None)
            with self._loan.opening():
                job, task = self._open(command.ref, "task")
            self._choose_kernels(job)
            prepare_lookups(job, self._open_store("task", command.tables), self._device)
            for module in job.modules():
                module.to(self._device).eval()
            fetcher = self._open(command.dataset, "task data") if command.dataset else None
            self._forks.serve("task", fetcher)
            variables = self._variables.values("task")
            self._task = RunningTask(job, task, fetcher, variables, self._device)

    def _end_task(self, _: messages.EndTask) -> None:
        was_written_to = self._loan.was_written_to
        self._task, self._loan = None, Loan()
        self._forks.serve("task", None)
        self._variables.drop("task data", "task")
        self._close_stores("task")
        if self._device.type != "cpu":
            gc.collect()  # What it has not borrowed may be in cycles.
        self._connection.send(messages.DONE, was_written_to)

    def _drop_training(self) -> None:
        if self._replica is not None:
            self._replica.close()
        self._replica = self._fetcher = None
        self._forks.serve("training", None)
        self._forks.serve("task", None)
        self._loan = Loan()
        self._variables.drop("data", "training", "task data", "task")
        self._close_stores("training", "task")
        if self._workspace is not None:
            self._workspace.use(())
        gc.collect()

    def _unload(self, _: messages.Unload) -> None:
        self._drop_training()
        self._peers.disconnect_devices()
        if self._device.type != "cpu":
            torch.get_device_module(self._device).empty_cache()
        with contextlib.suppress(AttributeError, OSError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)
        self._connection.send(messages.DONE, None)


def _survive_sigterm(survives: bool) -> None:
    # A cluster may signal every process of the job, and the driver needs this one to save.
    signal.signal(signal.SIGTERM, (lambda *_: None) if survives else signal.SIG_DFL)
