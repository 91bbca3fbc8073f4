"""The host's side of one task's training step: compiling it, feeding it, and reading its reports."""

import dataclasses
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from laminax.arguments import is_number
from laminax.errors import ConfigError, TrainingError
from laminax.layers import Dropout
from laminax.layers.base import id_checks, tree
from laminax.supervised.feeds import Batch
from laminax.supervised.state import TrainState
from laminax.supervised.step import Report, TrainStep
from laminax.supervised.tasks import TrainTask

logger = logging.getLogger("laminax")


@dataclasses.dataclass
class Tally:
    """The steps since the last line of the log."""

    loss_sum: float = 0.0
    n_applied: int = 0
    n_skipped: int = 0
    n_skipped_in_a_row: int = 0
    gradients_l2: float = 0.0
    weights_l2: float = 0.0
    learning_rate: float | None = None


class Trainer:
    """Hyperparameters enter the compiled step as one array, so that changing them compiles nothing."""

    def __init__(self, task: TrainTask, step: TrainStep, out_shardings: Any, max_skipped_steps: int) -> None:
        self.task, self.step, self.tally = task, step, Tally()
        self.optimizer_name, self._max_skipped_steps = type(task.optimizer).__name__, max_skipped_steps
        self._dropouts = [it for it, _ in tree.walk(step.objective.layer) if isinstance(it, Dropout)]
        self._is_traced = (False,) * len(self._dropouts)  # A rate that has always been zero costs nothing.
        self._as_built = self._hyperparameters()
        self.compiled = jax.jit(
            self._packed_step, static_argnums=(4, 5), donate_argnums=0, out_shardings=out_shardings
        )
        if task.lr_schedule and "learning_rate" not in task.optimizer.opt_params:
            raise ConfigError(
                "A schedule cannot reach this Optax transformation's learning rate. Build it with "
                "optax.inject_hyperparams, or give it Optax's own schedule and set lr_schedule to None."
            )

    def arguments(self, step: int) -> tuple[np.ndarray, tuple[str, ...], tuple[bool, ...]]:
        """The hyperparameters at this step: their values, the optimizer's names, and the dropouts in use."""
        params = self._opt_params()
        if self.task.lr_schedule:
            params["learning_rate"] = float(self.task.lr_schedule(step))
        self.tally.learning_rate = params.get("learning_rate")
        rates = [layer.rate for layer in self._dropouts]
        self._is_traced = tuple(was or rate > 0 for was, rate in zip(self._is_traced, rates, strict=True))
        return np.array([*params.values(), *rates], np.float32), tuple(params), self._is_traced

    def _packed_step(
        self, state: TrainState, batch: Batch, stop_votes: Any, values: Any, names: Any, is_traced: Any
    ) -> tuple[TrainState, tuple[jax.Array, list[id_checks.IdRange]]]:
        opt_params = {name: values[index] for index, name in enumerate(names)}
        rates = {
            it: values[len(names) + index] for index, it in enumerate(self._dropouts) if is_traced[index]
        }
        state, report, id_ranges = self.step(state, batch, opt_params, rates)
        stops = False if stop_votes is None else stop_votes.any()
        return state, (jnp.array([*report, stops], jnp.float32), id_ranges)

    def read(self, step: int, packed: jax.Array, id_ranges: list[id_checks.IdRange]) -> bool:
        """Waits for a step and counts it. Returns whether any host had asked to stop."""
        *values, stops = np.asarray(packed).tolist()
        report, tally = Report(*values), self.tally
        if report.is_applied:
            tally.loss_sum, tally.n_applied = tally.loss_sum + report.loss, tally.n_applied + 1
            tally.gradients_l2, tally.weights_l2 = report.gradients_l2, report.weights_l2
            tally.n_skipped_in_a_row = 0
        else:
            id_checks.raise_if_outside(id_ranges)
            self._skip(step, report)
        return bool(stops)

    def _skip(self, step: int, report: Report) -> None:
        self.tally.n_skipped += 1
        self.tally.n_skipped_in_a_row += 1
        cause = f"the loss is {report.loss:.4g}"
        if report.first_bad_gradient >= 0:
            cause += (
                f" and the gradient of {self.step.trainable[int(report.first_bad_gradient)]} is not finite"
            )
        if self.tally.n_skipped_in_a_row >= self._max_skipped_steps:
            raise TrainingError(
                f"At step {step} {cause}, after {self.tally.n_skipped_in_a_row} such steps in a row. None of "
                "them changed the weights. Check the data for NaN, or lower the learning rate."
            )
        logger.warning("Skipped step %d: %s.", step, cause)

    def take_values(self) -> dict[str, float]:
        """The values for a line of the log. Starts a new tally."""
        tally, self.tally = self.tally, Tally(n_skipped_in_a_row=self.tally.n_skipped_in_a_row)
        values: dict[str, Any] = {"skipped_steps": tally.n_skipped or None}
        if tally.n_applied:
            values = {
                "loss": tally.loss_sum / tally.n_applied,
                "learning_rate": tally.learning_rate,
                "gradients_l2": tally.gradients_l2,
                "weights_l2": tally.weights_l2,
            } | values
        return {name: value for name, value in values.items() if value is not None}

    def get_state(self) -> dict[str, Any]:
        schedule: Any = self.task.lr_schedule
        return {
            "optimizer": self.optimizer_name,
            "data": self.task.feed.get_state(),
            "schedule": schedule.get_state() if hasattr(schedule, "get_state") else None,
            "tally": dataclasses.asdict(self.tally),
            # Only those changed while it ran: the others should follow the config, if that has changed.
            "hyperparameters": {
                name: value
                for name, value in self._hyperparameters().items()
                if value != self._as_built.get(name)
            },
        }

    def set_state(self, state: dict[str, Any]) -> None:
        schedule: Any = self.task.lr_schedule
        self.task.feed.set_state(state["data"])
        if state["schedule"] is not None and hasattr(schedule, "set_state"):
            schedule.set_state(state["schedule"])
        self.tally = Tally(**state["tally"])
        changed = state["hyperparameters"]
        self.task.optimizer.opt_params.update({it: changed[it] for it in self._opt_params() if it in changed})
        for index, layer in enumerate(self._dropouts):
            layer.rate = changed.get(f"dropout_{index}", layer.rate)

    def _opt_params(self) -> dict[str, float]:
        params = self.task.optimizer.opt_params
        return {name: float(it) for name, it in params.items() if is_number(it)}

    def _hyperparameters(self) -> dict[str, float]:
        return self._opt_params() | {
            f"dropout_{index}": float(it.rate) for index, it in enumerate(self._dropouts)
        }
