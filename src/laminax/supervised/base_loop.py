"""What every kind of training shares: the order of things, callbacks, the log, and saving and resuming."""

import abc
import collections
import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from laminax.arguments import PathLike, require_counts
from laminax.checkpoints import Checkpoint, CheckpointStore, save_file
from laminax.checkpoints.store import read_any
from laminax.config import trust
from laminax.errors import CheckpointError, ConfigError, DataError
from laminax.runs.folder import RunFolder
from laminax.supervised import hosts, interrupts
from laminax.supervised.callbacks import Progress, TrainingStepCallback
from laminax.supervised.callbacks.base import Routine, require_metric
from laminax.supervised.history import History

__all__ = ["BaseLoop"]

logger = logging.getLogger("laminax")

# A test of the step, or a number of steps: then the first step and every multiple count.
Cadence: TypeAlias = int | Callable[[int], bool] | None


class BaseLoop(abc.ABC):
    """Takes steps, and round each one logs, evaluates, runs callbacks and saves, in that order.

    A subclass says what a step is and what a checkpoint holds, and ends its constructor with `_resume()`.
    """

    stride = 1  # How far one `_take_step` moves `step`.
    metric_names: list[str] | None = None  # Of an "eval" line, if they are known beforehand.
    _IGNORED_ON_OPENING = ("output_dir", "callbacks")  # A run's config cannot bind these; see `config.trust`.

    def __init__(
        self,
        output_dir: PathLike | None = None,
        *,
        log_at: Cadence = None,
        eval_at: Cadence = None,
        checkpoint_at: Cadence = None,
        permanent_checkpoint_at: Cadence = None,
        checkpoint_low_metric: str | None = None,
        checkpoint_high_metric: str | None = None,
        n_checkpoints_to_keep: int = 3,
        callbacks: Sequence[Any] | None = None,
        progress: bool = True,
    ) -> None:
        if trust.current_purpose() and output_dir is not None:
            raise ConfigError(
                f"Opening a run writes nothing, but its config gives a loop the folder {output_dir}."
            )
        self.step, self.history = 0, History()
        self.folder = None if output_dir is None else RunFolder(output_dir)
        self.output_dir = None if output_dir is None else os.path.expanduser(output_dir)
        lowest, highest = (
            it and it.removeprefix("metrics/") for it in (checkpoint_low_metric, checkpoint_high_metric)
        )
        self._ranked_by = [name for name in (lowest, highest) if name]
        self._store = (
            CheckpointStore(self.folder.path, keep=n_checkpoints_to_keep, lowest=lowest, highest=highest)
            if self.folder
            else None
        )
        self._logged: dict[str, tuple[int, Mapping[str, float]]] = {}  # The newest line of each split.
        self._saved_step = self._final_step = self._newest_on_disk = 0
        self._stop_reason, self._is_eval_pending = "", False
        self._interrupt = interrupts.Interrupt()

        is_log, is_eval = self._step_predicate("log_at", log_at), self._step_predicate("eval_at", eval_at)
        is_save = self._step_predicate("checkpoint_at", checkpoint_at)
        self._is_permanent = self._step_predicate(
            "permanent_checkpoint_at", permanent_checkpoint_at, at_first=False
        )

        def evaluates(step: int) -> bool:
            return is_eval(step) or 0 < self._final_step <= step

        def saves(step: int) -> bool:
            return is_save(step) or self._is_permanent(step) or (bool(self._ranked_by) and evaluates(step))

        if not isinstance(callbacks, Sequence | None):
            raise ConfigError(f"callbacks is a list, got {callbacks!r}. Put it in brackets.")
        self._given_callbacks = list(callbacks or ())
        self._before = [
            Routine(lambda step: is_log(step) or evaluates(step), self._log_training),
            Routine(evaluates, self.run_evals),
        ]
        self._after = [Routine(saves, self._save), *([Progress()] if progress and hosts.is_chief() else [])]

    # What a subclass defines.

    @abc.abstractmethod
    def _take_step(self) -> None:
        """Trains from `self.step` to `self.step + self.stride`. If it raises, the last step is saved."""

    @abc.abstractmethod
    def _training_values(self) -> Mapping[str, float]:
        """The values for a "train" line, over the steps since the last one."""

    @abc.abstractmethod
    def _evaluate(self) -> Mapping[str, float]:
        """The values for an "eval" line; empty if there is nothing to evaluate."""

    @abc.abstractmethod
    def _snapshot(self) -> Checkpoint:
        """Copies of everything that the next step depends on."""

    @abc.abstractmethod
    def _restore(self, checkpoint: Checkpoint) -> None:
        """The inverse of `_snapshot`."""

    def _publish(self) -> None:  # noqa: B027
        """Hands the current weights to the user's model."""

    def _check_ahead(self, n_steps: int) -> None:  # noqa: B027
        """Refuses a run that is bound to fail, before anything is compiled or written."""

    def _end_of_run(self) -> None:  # noqa: B027
        """Waits for the last step, and raises what went wrong in it."""

    def _agrees_to_stop(self, is_asked_here: bool) -> bool:
        """Whether to stop for a signal now. Several hosts must all give one answer."""
        return is_asked_here

    def _history_keys(self, split: str, name: str) -> list[str]:
        return [f"metrics/{name}" if split == "eval" else f"training/{name}"]

    def status(self) -> Mapping[str, float]:
        """A few recent values for the progress bar. It must not wait for the device."""
        return {}

    # What a user calls.

    def run(self, n_steps: int = 1) -> None:
        """Takes `n_steps` more steps, and saves. SIGTERM and Ctrl-C save at the next step, then exit."""
        require_counts("run", n_steps=n_steps, least=0)
        self._check_ahead(n_steps)
        for name in self._ranked_by:
            require_metric("Checkpoints are ranked by", name, self.metric_names)
        last_step, self._stop_reason = self.step + n_steps, ""
        with hosts.reporting_lost_peers(), self._writing(), interrupts.deferred() as self._interrupt:
            with self._running(last_step):
                is_interrupted = self._run_to(last_step)
            if self._stop_reason:
                logger.warning("Stopped at step %d: %s.", self.step, self._stop_reason)
            if is_interrupted or self._interrupt.received:
                saved = " It is saved: run the same command to resume." if self.folder else ""
                logger.warning("Interrupted at step %d.%s", self.step, saved)
                self._interrupt.deliver()

    def run_until(self, step: int) -> None:
        """Trains until `step`, and evaluates there. A run that is already that far is left alone."""
        self._final_step = step
        try:
            self.run(max(step - self.step, 0))
        finally:
            self._final_step = 0

    def stop(self, reason: str = "a callback asked to") -> None:
        """Ends the current `run` when this step has ended."""
        self._stop_reason = reason

    def run_evals(self) -> dict[str, float]:
        """Evaluates now, logs the values, and returns them."""
        self._is_eval_pending = True  # If this fails, the run is saved, and evaluates first when it goes on.
        values = dict(self._evaluate())
        self._is_eval_pending = False
        for name in self._ranked_by:
            require_metric("Checkpoints are ranked by", name, values)
        self._log("eval", values)
        return values

    def save_checkpoint(self, basename: str | None = None) -> None:
        """Saves this step now. A `basename` other than Trax's "model" also writes `BASENAME.pkl.gz`."""
        if self.folder is None or self._store is None:
            raise CheckpointError("This loop has no output_dir to save to.")
        with self._writing():
            self._saved_step = -1
            self._save()
            if basename not in (None, "model"):
                checkpoint = self._checkpoint()
                if hosts.is_chief():
                    save_file(self.folder.path / f"{basename}.pkl.gz", checkpoint)

    def load_checkpoint(self, directory: PathLike | None = None, filename: str | None = None) -> None:
        """Goes to the newest checkpoint of a run, by default this one, or to the one called `filename`."""
        if (directory := directory or self.output_dir) is None:
            raise CheckpointError("This loop has no output_dir to load from. Give a directory.")
        checkpoint = read_any(os.path.join(directory, filename or ""))
        if not isinstance(checkpoint, Checkpoint) or "callbacks" not in checkpoint.extras:
            raise CheckpointError(f"{directory} holds weights alone. Load those with model.init_from_file.")
        self._continue_from(checkpoint)

    # The machinery.

    def _run_to(self, last_step: int) -> bool:
        is_interrupted = False
        if self._is_eval_pending:
            self.run_evals()
        try:
            while self.step < last_step and not self._stop_reason and not is_interrupted:
                self._step_with_callbacks(self.step + self.stride)
                is_interrupted = self._agrees_to_stop(self._interrupt.received is not None)
            self._end_of_run()
        except Exception as error:
            # Hosts save together, and only bad data reaches them all. A first step is not worth a folder.
            if self.step > self.stride and (isinstance(error, DataError) or hosts.is_alone()):
                with contextlib.suppress(Exception):  # The first error is the one to report.
                    self._save()
            raise
        self._save()
        return is_interrupted

    def _step_with_callbacks(self, step: int) -> None:
        due = [callback for callback in self.callbacks if callback.call_at(step)]
        for callback in due:
            if callback.uses_model and type(callback).on_step_begin is not TrainingStepCallback.on_step_begin:
                self._publish()
            callback.on_step_begin(step)
        self._take_step()
        self.step = step
        for callback in due:
            if callback.uses_model:
                self._publish()
            callback.on_step_end(step)
        if self._store:
            self._store.check()

    @contextlib.contextmanager
    def _running(self, last_step: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for callback in self.callbacks:
                callback.on_run_begin(last_step)
                stack.callback(callback.on_run_end)
            stack.callback(self._publish)
            yield

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Holds the folder, with its log cut back to this step, until the last checkpoint is on the disk."""
        if self.folder is None or self._store is None or not hosts.is_chief():
            yield
            return
        with self.folder.locked():
            self._store.wait()
            if (newest := max(self._store.steps(), default=0)) > max(self.step, self._newest_on_disk):
                raise CheckpointError(
                    f"{self.folder.path} has moved on to step {newest} meanwhile. Make a new loop."
                )
            if newest > self.step:
                raise CheckpointError(
                    f"This loop is back at step {self.step}, but {self.folder.path} goes on to {newest}. "
                    "Give it a new output_dir, so that the later checkpoints stay."
                )
            self.folder.rewind_log(self.step)
            try:
                try:
                    yield
                finally:
                    self._store.wait()
            except CheckpointError:
                self._saved_step = -1  # So that the next chance to save is taken.
                raise

    def _resume(self) -> None:
        """Makes the callbacks, then goes on from the folder's newest whole checkpoint, if there is one."""
        self.callbacks = [*self._before, *map(self._as_callback, self._given_callbacks), *self._after]
        for callback in self.callbacks:
            callback.loop = self
        if self.folder is None or self._store is None:
            return
        checkpoint = None
        if hosts.is_chief() and self.folder.path.exists():
            with self.folder.locked():
                checkpoint = self._store.latest(repair=True)
        if (step := hosts.values_of_all(checkpoint.step if checkpoint else -1)[0]) >= 0:
            checkpoint = checkpoint or self._store.latest()
            if checkpoint is None or checkpoint.step != step:
                raise CheckpointError(
                    f"Process 0 has step {step}, but {self.folder.path} does not. Share the folder."
                )
            self._continue_from(checkpoint)
            self._saved_step = self._newest_on_disk = step
            logger.warning("Resuming %s from step %d.", self.output_dir, step)

    def _continue_from(self, checkpoint: Checkpoint) -> None:
        self._restore(checkpoint)
        self.step, self.history, self._logged = checkpoint.step, History(), {}
        self._is_eval_pending = checkpoint.extras.get("is_eval_owed", False)
        for name, callback in self._named_callbacks().items():
            if (state := checkpoint.extras["callbacks"].get(name)) is not None:
                callback.set_state(state)
        for line in self.folder.lines(up_to=self.step) if self.folder else ():
            step, split = line.pop("step"), line.pop("split")
            self._remember(step, split, {name: math.nan if it is None else it for name, it in line.items()})

    def _checkpoint(self) -> Checkpoint:
        checkpoint = self._snapshot()
        states = {name: callback.get_state() for name, callback in self._named_callbacks().items()}
        checkpoint.extras["callbacks"] = {name: state for name, state in states.items() if state is not None}
        checkpoint.extras["is_eval_owed"] = self._is_eval_pending
        step, values = self._logged.get("eval", (-1, {}))
        checkpoint.metrics = dict(values) if step == self.step else {}
        return checkpoint

    def _save(self) -> None:
        if self.folder is None or self._store is None or self._saved_step == self.step:
            return
        checkpoint, self._saved_step = self._checkpoint(), self.step
        if hosts.is_chief():
            self.folder.sync_log()
            self._store.save(checkpoint, permanent=self._is_permanent(self.step))
            self._newest_on_disk = self.step

    def _log_training(self) -> None:
        self._log("train", self._training_values())

    def _log(self, split: str, values: Mapping[str, float]) -> None:
        if not values or self._logged.get(split, (-1,))[0] == self.step:
            return
        self._remember(self.step, split, values)
        if self.folder and hosts.is_chief():
            with self.folder.locked():
                self.folder.log(self.step, split, values)
        for callback in self.callbacks:
            callback.on_log(self.step, split, values)

    def _remember(self, step: int, split: str, values: Mapping[str, float]) -> None:
        self._logged[split] = step, values
        for name, value in values.items():
            for key in self._history_keys(split, name):
                self.history.append(split, key, step, value)

    def _as_callback(self, callback: Any) -> TrainingStepCallback:
        instance = (
            callback(self)
            if callable(callback) and not isinstance(callback, TrainingStepCallback)
            else callback
        )
        if not isinstance(instance, TrainingStepCallback):
            raise ConfigError(f"A callback is a TrainingStepCallback, or a class of them; got {instance!r}.")
        return instance

    def _named_callbacks(self) -> dict[str, TrainingStepCallback]:
        counts: collections.Counter[str] = collections.Counter()
        named = {}
        for callback in self.callbacks:
            kind = type(callback).__name__
            named[f"{kind}_{counts[kind]}"] = callback
            counts[kind] += 1
        return named

    def _step_predicate(
        self, argument: str, cadence: Cadence, at_first: bool = True
    ) -> Callable[[int], bool]:
        if cadence is None or callable(cadence):
            return cadence or (lambda step: False)
        require_counts(type(self).__name__, **{argument: cadence})
        return lambda step: step % cadence < self.stride or (at_first and step == self.stride)
