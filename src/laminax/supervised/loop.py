"""`Loop`: supervised training, on one device or many."""

import dataclasses
import logging
import os
import random as python_random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from laminax import shapes
from laminax.checkpoints import Checkpoint
from laminax.checkpoints.locate import TRAX_FILE
from laminax.config import configurable
from laminax.data.streams import check_count
from laminax.errors import CheckpointError, ConfigError
from laminax.fastmath import random
from laminax.layers import Layer
from laminax.layers.base import files, loading, policy, tree
from laminax.supervised.base_loop import BaseLoop, Cadence
from laminax.supervised.evaluation import Evaluator
from laminax.supervised.objective import Objective
from laminax.supervised.sharding import Placement, Rules, to_host
from laminax.supervised.speed import Speedometer
from laminax.supervised.state import TaskState, TrainState
from laminax.supervised.step import TrainStep
from laminax.supervised.tasks import EvalTask, TrainTask
from laminax.supervised.trainer import Trainer

logger = logging.getLogger("laminax")


@configurable
class Loop(BaseLoop):
    """Trains a model on tasks. With an `output_dir` it saves as it goes, and resumes from what is there.

    >>> from laminax import layers as tl, optimizers
    >>> x = np.ones((8, 2), np.float32)
    >>> task = TrainTask([(x, 3 * x[:, :1], x[:, :1])] * 50, tl.L2Loss(), optimizers.SGD(0.1))
    >>> loop = Loop(tl.Dense(1), task, progress=False)
    >>> loop.run(50)
    >>> round(float(loop.model(x)[0, 0]), 3)
    3.0

    Args:
        model: Layers that have no weights are initialised; the rest keep theirs.
        tasks: One `TrainTask` or several.
        eval_model: Evaluated in its own modes, with the model's weights; by default the model, in `eval`.
        eval_tasks: One `EvalTask` or several.
        checkpoint_at, permanent_checkpoint_at, eval_at, log_at: A test of the step, or a number of steps. By
            default, as the first task says.
        checkpoint_low_metric, checkpoint_high_metric: Also keep the best checkpoint by this eval metric.
        which_task: The index of the task for a step; by default they take turns.
        n_devices: By default, all.
        random_seed: For initial weights and dropout; 0 by default. If given it also seeds `random` and NumPy.
        callbacks: `TrainingStepCallback`s, or classes of them, which are called with the loop.
        n_microbatches: Accumulate each batch's gradient over this many parts, to save memory.
        precision: "bfloat16" rounds the operands of matrix products. Weights stay in float32.
        sharding: `fully_sharded()`, `tensor_parallel()`, or mesh axes by path pattern. Replicated by default.
        model_axis_size: How many devices share each row of a batch.
        ema_decay: Evaluate a moving average of the weights that decays by this factor at each step.
        max_skipped_steps: A step whose loss or gradient is not finite is skipped; this many in a row stop.
    """

    def __init__(
        self,
        model: Layer,
        tasks: TrainTask | Sequence[TrainTask],
        eval_model: Layer | None = None,
        eval_tasks: EvalTask | Sequence[EvalTask] | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        checkpoint_at: Cadence = None,
        checkpoint_low_metric: str | None = None,
        checkpoint_high_metric: str | None = None,
        permanent_checkpoint_at: Cadence = None,
        eval_at: Cadence = None,
        which_task: Callable[[int], int] | None = None,
        n_devices: int | None = None,
        random_seed: int | None = None,
        *,
        callbacks: Sequence[Any] | None = None,
        log_at: Cadence = None,
        n_checkpoints_to_keep: int = 3,
        n_microbatches: int = 1,
        precision: str = "float32",
        sharding: Rules | None = None,
        model_axis_size: int = 1,
        ema_decay: float | None = None,
        max_skipped_steps: int = 5,
        progress: bool = True,
    ) -> None:
        self.tasks = [tasks] if isinstance(tasks, TrainTask) else list(tasks)
        self.eval_tasks = [eval_tasks] if isinstance(eval_tasks, EvalTask) else list(eval_tasks or ())
        _check_arguments(model, self.tasks, n_microbatches, precision, ema_decay)
        usually = self.tasks[0].n_steps_per_checkpoint
        super().__init__(
            output_dir,
            log_at=log_at or usually,
            eval_at=eval_at or usually,
            checkpoint_at=checkpoint_at or usually,
            permanent_checkpoint_at=permanent_checkpoint_at or self.tasks[0].n_steps_per_permanent_checkpoint,
            checkpoint_low_metric=checkpoint_low_metric,
            checkpoint_high_metric=checkpoint_high_metric,
            n_checkpoints_to_keep=n_checkpoints_to_keep,
            callbacks=callbacks,
            progress=progress,
        )
        self._model, self._eval_model = model, eval_model
        self._which_task = which_task or (lambda step: step % len(self.tasks))
        self._placement = Placement(n_devices, model_axis_size, sharding)
        self.n_devices = self._placement.n_devices

        key = seed_everything(random_seed)
        objectives = [Objective(model, [task.loss_layer]) for task in self.tasks]
        for objective, task in zip(objectives, self.tasks, strict=True):
            objective.init(task.sample_batch, key, uses_all=True)
            objective.check_ids(task.feed.peek())
        self._input_signature = shapes.signature(files.model_inputs(model, self.tasks[0].sample_batch))
        model._input_signature = self._input_signature
        self._take_up_trax_weights()
        if eval_model is not None:
            _match_paths(eval_model, model, self._input_signature)

        steps = [
            TrainStep(objective, task.optimizer, index, n_microbatches, precision, ema_decay)
            for index, (objective, task) in enumerate(zip(objectives, self.tasks, strict=True))
        ]
        self.state, self._shardings = self._initial_state(steps, random.derive(key, 1), ema_decay is not None)
        out_shardings = self._shardings, self._placement.replicated
        self._trainers = [
            Trainer(task, step, out_shardings, max_skipped_steps)
            for task, step in zip(self.tasks, steps, strict=True)
        ]
        mode = "eval" if eval_model is None else None
        self._evaluators = [
            Evaluator(eval_model or model, task, self._placement, mode, precision) for task in self.eval_tasks
        ]
        self._speed = Speedometer(self.tasks[0].sample_batch)
        self._unread: list[tuple[Any, ...]] = []
        self._is_published = self._is_asked_to_stop = False
        self._publish()
        self._resume()

    @property
    def model(self) -> Layer:
        """The model, with the current weights."""
        self._publish()
        return self._model

    @property
    def eval_model(self) -> Layer:
        """The `eval_model` that was given, or else the model, with the current weights."""
        self._publish()
        return self._eval_model or self._model

    def status(self) -> Mapping[str, float]:
        tally, (_, logged) = self._trainers[0].tally, self._logged.get("train", (0, {}))
        loss = {"loss": tally.loss_sum / tally.n_applied} if tally.n_applied else {}
        return (
            {name: it for name, it in logged.items() if name == "loss" or name.endswith("_per_second")}
            | loss
            | self._speed.rates()
        )

    # Stepping.

    def _check_ahead(self, n_steps: int) -> None:
        if len(self.tasks) == 1:
            self.tasks[0].feed.require(n_steps)
        self._is_asked_to_stop = False
        self._speed.reset()

    def _take_step(self) -> None:
        step = self.step + 1
        if (index := self._which_task(step)) not in range(len(self.tasks)):
            raise ConfigError(
                f"which_task gave {index!r} at step {step}, but there are {len(self.tasks)} tasks."
            )
        trainer = self._trainers[index]
        batch = trainer.task.next_batch()
        self._speed.count(batch)
        self._take_back()
        self.state, report = trainer.compiled(
            self.state, self._placement.split(batch), self._stop_votes(), *trainer.arguments(step)
        )
        self._unread.append((trainer, step, *report))
        self._read_reports(leave=1)  # The device works on this step while the host reads the one before.

    def _read_reports(self, leave: int = 0) -> None:
        while len(self._unread) > leave:
            trainer, *report = self._unread.pop(0)
            self._is_asked_to_stop |= trainer.read(*report)

    def _stop_votes(self) -> jax.Array | None:
        """Whether each device's process has had a signal. The step tells every process of any."""
        if jax.process_count() == 1:
            return None
        vote = np.array([self._interrupt.received is not None])
        return jax.make_array_from_callback((self.n_devices,), self._placement.by_devices, lambda _: vote)

    def _agrees_to_stop(self, is_asked_here: bool) -> bool:
        return is_asked_here if jax.process_count() == 1 else self._is_asked_to_stop

    def _end_of_run(self) -> None:
        self._read_reports()

    # The model's weights. While it shares them with the state, a step must not overwrite them.

    def _publish(self) -> None:
        if self._is_published:
            return
        for trainer, task in zip(self._trainers, self.state.tasks, strict=True):
            tree.assign(trainer.step.objective.layer, "weights", self.state.weights | task.loss_weights)
            tree.assign(trainer.step.objective.layer, "state", self.state.layer_state | task.loss_state)
        if self._eval_model is not None:
            tree.assign(self._eval_model, "weights", self._for_eval_model(self.state.weights))
            paths = zip(self._eval_model.named_state(), self._model.named_state().values(), strict=False)
            tree.assign(self._eval_model, "state", dict(paths))
        self._is_published = True

    def _take_back(self) -> None:
        """Copies the weights from the model, where the user may have changed them."""
        if not self._is_published:
            return
        weights, layer_state = self._model.named_weights(), self._model.named_state()
        if problems := loading.misfits(self.state.weights, weights):
            raise CheckpointError(f"The model's weights have changed shape:{loading.listed(problems)}")
        put, tasks = self._placement.put, []
        for trainer, task in zip(self._trainers, self.state.tasks, strict=True):
            loss_weights, loss_state = _of_loss(trainer.step.objective, self._model)
            tasks.append(
                dataclasses.replace(task, loss_weights=put(loss_weights), loss_state=put(loss_state))
            )
        self.state = self.state.replace(
            weights=put(weights, self._shardings.weights), layer_state=put(layer_state), tasks=tuple(tasks)
        )
        self._is_published = False

    def _for_eval_model(self, weights: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        paths = zip(
            self._model.named_weights(), (self._eval_model or self._model).named_weights(), strict=True
        )
        return {theirs: weights[ours] for ours, theirs in paths if ours in weights}

    # Logging.

    def _training_values(self) -> Mapping[str, float]:
        self._read_reports()
        values = {
            f"task_{index}/{name}" if index else name: value
            for index, trainer in enumerate(self._trainers)
            for name, value in trainer.take_values().items()
        }
        values |= self._speed.rates()
        self._speed.reset()
        return values

    def _evaluate(self) -> Mapping[str, float]:
        self._read_reports()
        self._publish()
        values = _merged(evaluate(self._for_eval_model(self.state.average)) for evaluate in self._evaluators)
        for task in self.tasks:
            if values and hasattr(task.lr_schedule, "observe"):
                task.lr_schedule.observe(self.step, values)  # type: ignore[union-attr]
        return values

    def _history_keys(self, split: str, name: str) -> list[str]:
        if split == "train" and name == "loss":
            return ["training/loss", f"metrics/{self.tasks[0].loss_name}"]
        return super()._history_keys(split, name.replace("steps_per_second", "steps per second"))

    # Saving and resuming.

    def _initial_state(
        self, steps: list[TrainStep], key: jax.Array, keeps_average: bool
    ) -> tuple[TrainState, Any]:
        weights, zero = self._model.named_weights(), np.int32(0)
        tasks = []
        for step in steps:
            loss_weights, loss_state = _of_loss(step.objective, self._model)
            step.optimizer.trainable(weights | loss_weights)
            slots = jax.eval_shape(step.optimizer.initial_slots, weights | loss_weights)
            tasks.append(TaskState(zero, slots, loss_weights, loss_state))  # type: ignore[arg-type]
        average = {
            path: np.asarray(to_host(weight), np.float32) for path, weight in weights.items() if keeps_average
        }
        state = TrainState(zero, key, weights, self._model.named_state(), tuple(tasks), average)  # type: ignore[arg-type]
        shardings = state.shardings(self._placement)

        def without_slots(it: TrainState) -> TrainState:
            return it.replace(tasks=tuple(dataclasses.replace(task, slots={}) for task in it.tasks))

        state = self._placement.put(without_slots(state), without_slots(shardings))
        # Made where they will lie, so that no one device ever holds all the slots.
        tasks = [
            dataclasses.replace(
                task,
                slots=jax.jit(step.optimizer.initial_slots, out_shardings=where.slots)(
                    state.weights | task.loss_weights
                ),
            )
            for step, task, where in zip(steps, state.tasks, shardings.tasks, strict=True)
        ]
        return state.replace(tasks=tuple(tasks)), shardings

    def _snapshot(self) -> Checkpoint:
        self._read_reports()
        self._take_back()
        extras = {
            "input_signature": files.stored_signature(self._input_signature),
            "tasks": [trainer.get_state() for trainer in self._trainers],
            "eval_data": [task.feed.get_state() if task.n_eval_batches else None for task in self.eval_tasks],
        }
        return Checkpoint(
            self.step, to_host(self.state.weights), to_host(self.state.beside_weights()), extras
        )

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._unread.clear()
        self._take_back()
        wanted, saved = self.state.beside_weights(), checkpoint.state
        problems = loading.misfits(self.state.weights, checkpoint.weights)
        problems += loading.misfits(self.state.layer_state, files.under("model", saved))
        if problems:
            raise CheckpointError(
                f"The checkpoint of step {checkpoint.step} does not fit this model:"
                f"{loading.listed(problems)}\nGo back to the settings that made it, or choose another output_dir."
            )
        usable = {f"average/{path}": weight for path, weight in checkpoint.weights.items()} | saved
        for index, (trainer, extras) in enumerate(
            zip(self._trainers, checkpoint.extras["tasks"], strict=False)
        ):
            task = f"tasks/{index}"
            is_same = extras["optimizer"] == type(trainer.task.optimizer).__name__
            if not is_same or loading.misfits(files.under(task, wanted), files.under(task, saved)):
                logger.warning("The optimizer or the loss has changed, so its slots start afresh.")
                usable = {
                    name: it
                    for name, it in usable.items()
                    if not name.startswith((f"{task}/slots/", f"{task}/n_"))
                }
            trainer.set_state(extras)
        for eval_task, position in zip(self.eval_tasks, checkpoint.extras["eval_data"], strict=False):
            if position is not None and eval_task.n_eval_batches:
                eval_task.feed.set_state(position)

        fitting = {
            it: usable[it].astype(wanted[it].dtype)
            for it in wanted.keys() & usable
            if usable[it].shape == wanted[it].shape
        }
        weights = {path: checkpoint.weights[path].astype(it.dtype) for path, it in self.state.weights.items()}
        self.state = self._placement.put(
            self.state.with_stored(fitting).replace(weights=weights), self._shardings
        )
        self._publish()

    def _take_up_trax_weights(self) -> None:
        """Trax's `Loop` goes on from a `model.pkl.gz` in its folder, so programs put their weights there."""
        if (
            self.folder
            and self._store
            and (self.folder.path / TRAX_FILE).exists()
            and not self._store.steps()
        ):
            self._model.init_from_file(self.folder.path / TRAX_FILE, input_signature=self._input_signature)
            logger.info("Starting at step 0 from the weights in %s.", self.folder.path / TRAX_FILE)


def seed_everything(seed: int | None) -> jax.Array:
    if seed is not None:
        check_count("Loop", "random_seed", seed, least=0)
        python_random.seed(seed)
        np.random.seed(seed % 2**32)
    return np.array(divmod(seed or 0, 2**32), np.uint32)  # type: ignore[return-value]


def _check_arguments(
    model: Any, tasks: list[Any], n_microbatches: int, precision: str, ema_decay: Any
) -> None:
    if not isinstance(model, Layer):
        raise ConfigError(f"Loop needs a layer as its model, got {getattr(model, '__name__', model)!r}.")
    if not tasks or not all(isinstance(task, TrainTask) for task in tasks):
        raise ConfigError(f"Loop needs one TrainTask or several, got {tasks!r}.")
    if ema_decay is not None and not 0 <= ema_decay < 1:
        raise ConfigError(f"ema_decay is at least 0 and less than 1, got {ema_decay}.")
    check_count("Loop", "n_microbatches", n_microbatches)
    policy.check(precision=precision)


def _match_paths(eval_model: Layer, model: Layer, input_signature: Any) -> None:
    eval_model.init(input_signature, np.zeros(2, np.uint32))  # type: ignore[arg-type]
    ours, theirs = model.named_weights(), eval_model.named_weights()
    if [it.shape for it in ours.values()] != [it.shape for it in theirs.values()]:
        raise ConfigError(
            f"eval_model's weights are not the model's:{loading.listed(loading.misfits(theirs, ours))}"
        )


def _of_loss(objective: Objective, model: Layer) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
    """The weights and the state that belong to the loss alone."""
    layer, weights, state = objective.layer, model.named_weights(), model.named_state()
    return (
        {path: it for path, it in layer.named_weights().items() if path not in weights},
        {path: it for path, it in layer.named_state().items() if path not in state},
    )


def _merged(of_tasks: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """One line for all tasks. A name that an earlier task has taken gets its own task's number in front."""
    values: dict[str, float] = {}
    for index, of_task in enumerate(of_tasks):
        values |= {f"task_{index}/{name}" if name in values else name: it for name, it in of_task.items()}
    return values
