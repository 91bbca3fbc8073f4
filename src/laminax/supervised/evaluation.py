"""Measuring a model on an `EvalTask`."""

import logging
import math
import time
from typing import Any

import jax
import numpy as np

from laminax.errors import DataError
from laminax.fastmath import random
from laminax.layers import Layer
from laminax.layers.base import side_outputs
from laminax.layers.base.calls import Named
from laminax.supervised.feeds import Batch
from laminax.supervised.objective import Objective, count_rows
from laminax.supervised.sharding import Placement
from laminax.supervised.tasks import EvalTask
from laminax.trees import Tree

logger = logging.getLogger("laminax")

_ENDLESS = (
    "A whole pass of the evaluation data has not ended after %d batches. "
    "If the data is endless, set n_eval_batches, or train.eval_steps."
)


class Evaluator:
    """Computes a task's metrics with the weights that the model holds at each call.

    Totals are summed over the batches and finished once, so the batch size does not change the result.
    """

    def __init__(
        self,
        model: Layer,
        task: EvalTask,
        placement: Placement | None = None,
        mode: str | None = "eval",
        precision: str | None = None,
    ) -> None:
        self.task, self._placement, self._key = task, placement or Placement(), np.zeros(2, np.uint32)
        self.objective = objective = Objective(model, task.metrics)
        objective.init(task.sample_batch, self._key)

        def count(batch: Batch, *arguments: Any) -> Tree:
            counted, _, found = objective(batch, *arguments, mode=mode, precision=precision)
            logged = {
                name: it * count_rows(batch) for name, it in side_outputs.sums_and_weights(found).items()
            }
            return (counted, logged), side_outputs.of_kind("ids", found)

        self._count = jax.jit(count, out_shardings=self._placement.replicated)

    def __call__(self, weights: Named | None = None, step: int = 0) -> dict[str, float]:
        """The value of each metric by its name, then what layers log. `weights` stand in for the model's."""
        layer, totals = self.objective.layer, None
        held = layer.named_weights()
        held |= {path: weight.astype(held[path].dtype) for path, weight in (weights or {}).items()}
        state, warn_at = layer.named_state(), time.monotonic() + 120
        for index, batch in enumerate(self.task.batches()):
            key = random.derive(self._key, index)
            counted, id_ranges = self._count(self._placement.split(batch), held, state, key, np.int32(step))
            side_outputs.check_ids(id_ranges)
            if self.task.n_eval_batches is None and time.monotonic() > warn_at:
                logger.warning(_ENDLESS, index + 1)
                warn_at = math.inf
            counted = jax.tree.map(lambda total: np.asarray(total, np.float64), counted)
            totals = counted if totals is None else jax.tree.map(np.add, totals, counted)
        if totals is None:
            raise DataError("The evaluation data is empty.")
        values: dict[str, float] = {}
        for index, (name, counted) in enumerate(zip(self.task.metric_names, totals[0], strict=True)):
            values[f"{name}_{index}" if name in values else name] = float(counted.value)
        logged = {name: float(total / weight) for name, (total, weight) in totals[1].items() if weight}
        return values | {f"{name}_logged" if name in values else name: it for name, it in logged.items()}
