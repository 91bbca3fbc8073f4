"""The training step: gradients of the loss on the whole batch, then one update.

Nothing here mentions devices. The batch arrives split over them, so XLA sums the gradients by all-reduce.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from laminax import trees
from laminax.fastmath import random
from laminax.layers import Dropout, Totals
from laminax.layers.base.by_path import Named
from laminax.layers.base.id_checks import IdRange
from laminax.optimizers import Optimizer
from laminax.supervised.feeds import Batch
from laminax.supervised.objective import Objective, count_rows
from laminax.supervised.state import TaskState, TrainState
from laminax.trees import Tree


class Report(NamedTuple):
    """What a step tells the host."""

    loss: Any
    gradients_l2: Any
    weights_l2: Any
    is_applied: Any  # False if something was not finite or an id was out of range: then nothing changed.
    first_bad_gradient: Any  # An index into `TrainStep.trainable`, or -1.


@dataclasses.dataclass(frozen=True, eq=False)
class TrainStep:
    """A pure function from one `TrainState` to the next, for the task at `task_index`."""

    objective: Objective
    optimizer: Optimizer
    task_index: int = 0
    n_microbatches: int = 1
    precision: str = "float32"
    ema_decay: float | None = None

    @functools.cached_property
    def trainable(self) -> list[str]:
        weights = self.objective.layer.named_weights()
        return [
            it for it in self.optimizer.trainable(weights) if jnp.issubdtype(weights[it].dtype, jnp.inexact)
        ]

    def __call__(
        self,
        state: TrainState,
        batch: Batch,
        opt_params: Mapping[str, Any],
        dropout_rates: Mapping[Dropout, Any] | None = None,
    ) -> tuple[TrainState, Report, list[IdRange]]:
        task = state.tasks[self.task_index]
        weights, layer_state = state.weights | task.loss_weights, state.layer_state | task.loss_state
        lent = {id(layer): rate for layer, rate in (dropout_rates or {}).items()}
        key = random.derive(state.key, state.step)

        loss, grads, new_layer_state, id_ranges = self._gradients(weights, layer_state, batch, key, lent)

        squares = jnp.array([trees.inner_product(grads[path], grads[path]) for path in self.trainable])
        first_bad = jnp.argmax(jnp.append(~jnp.isfinite(squares), True))
        is_applied = jnp.isfinite(loss) & (first_bad == len(squares))
        for found in id_ranges:
            is_applied &= (found.extremes.min() >= 0) & (found.extremes.max() < found.limit)

        def update(state: TrainState) -> TrainState:
            return self._updated(state, grads, new_layer_state, opt_params)

        # With `where` in place of `cond`, XLA would copy every weight and slot before updating it.
        state = jax.lax.cond(is_applied, update, lambda unchanged: unchanged, state)

        weights = state.weights | state.tasks[self.task_index].loss_weights
        norms = jnp.sqrt(squares.sum()), trees.norm([weights[path] for path in self.trainable])
        report = Report(loss, *norms, is_applied, jnp.where(first_bad == len(squares), -1, first_bad))
        return state.replace(step=state.step + 1), report, id_ranges

    def _updated(
        self, state: TrainState, grads: Named, layer_state: Named, opt_params: Mapping[str, Any]
    ) -> TrainState:
        def part(named: Named, like: Named) -> Named:
            return {path: named[path].astype(like[path].dtype) for path in like}

        task, tasks = state.tasks[self.task_index], list(state.tasks)
        weights, slots, _ = self.optimizer.tree_update(
            task.n_updates,
            grads,
            state.weights | task.loss_weights,
            task.slots,
            opt_params,
            store_slots=False,
        )
        tasks[self.task_index] = TaskState(
            task.n_updates + 1, slots, part(weights, task.loss_weights), part(layer_state, task.loss_state)
        )
        return state.replace(
            weights=part(weights, state.weights),
            layer_state=part(layer_state, state.layer_state),
            tasks=tuple(tasks),
            average=self._averaged(state, weights),
        )

    def _gradients(
        self, weights: Named, layer_state: Named, batch: Batch, key: jax.Array, lent: Mapping[int, Any]
    ) -> tuple[jax.Array, Named, Named, list[IdRange]]:
        moving = {path: weights[path] for path in self.trainable}

        def of_part(layer_state: Named, part: Batch, key: jax.Array, is_whole: bool) -> Tree:
            def value(moving: Named) -> tuple[jax.Array, Tree]:
                (totals,), new_state, id_ranges = self.objective(
                    part, weights | moving, layer_state, key, precision=self.precision, own_state=lent
                )
                return self.objective.finish(0, totals) if is_whole else totals.sum, (
                    totals,
                    new_state,
                    id_ranges,
                )

            grads, (totals, new_state, id_ranges) = jax.grad(value, has_aux=True)(moving)
            return (grads, totals), new_state, id_ranges

        if self.n_microbatches == 1:
            (grads, totals), layer_state, id_ranges = of_part(layer_state, batch, key, is_whole=True)
            return self.objective.finish(0, totals), grads, layer_state, id_ranges

        def accumulate(carry: Tree, scanned: tuple[jax.Array, Batch]) -> tuple[Tree, list[IdRange]]:
            (sums, layer_state), (index, part) = carry, scanned
            more, layer_state, id_ranges = of_part(
                layer_state, part, random.derive(key, index), is_whole=False
            )
            return (jax.tree.map(jnp.add, sums, more), layer_state), id_ranges

        parts, rest = _microbatches(batch, self.n_microbatches)
        first = jax.tree.map(lambda array: array[0], parts)
        shapes = jax.eval_shape(lambda: of_part(layer_state, first, key, is_whole=False)[0])
        zeros = jax.tree.map(lambda it: jnp.zeros(it.shape, jnp.promote_types(it.dtype, jnp.float32)), shapes)
        carry, id_ranges = jax.lax.scan(
            accumulate, (zeros, layer_state), (jnp.arange(count_rows(parts)), parts)
        )
        if count_rows(rest):
            carry, more_ranges = accumulate(carry, (jnp.asarray(count_rows(parts)), rest))
            id_ranges += more_ranges
        (grads, totals), layer_state = carry
        # Dividing once, by the weight of the whole batch, keeps unequally padded parts exact.
        loss, scale = jax.value_and_grad(lambda it: self.objective.finish(0, Totals(it, totals.weight)))(
            totals.sum
        )
        return loss, jax.tree.map(lambda grad: grad * scale, grads), layer_state, id_ranges

    def _averaged(self, state: TrainState, weights: Named) -> Named:
        if self.ema_decay is None:
            return state.average
        # Early on this is a plain mean of the steps so far, so the initial weights do not linger in it.
        share = jnp.maximum(1 - self.ema_decay, 1 / (state.step + 1))
        return {path: mean + share * (weights[path] - mean) for path, mean in state.average.items()}


def _microbatches(batch: Batch, n_parts: int) -> tuple[Batch, Batch]:
    """Equal parts, stacked, and the rows left over. Each part takes its rows from every device's."""
    size = -(-count_rows(batch) // n_parts)
    n_whole = count_rows(batch) // size
    parts = jax.tree.map(
        lambda x: x[: size * n_whole].reshape(size, n_whole, *x.shape[1:]).swapaxes(0, 1), batch
    )
    return parts, jax.tree.map(lambda x: x[size * n_whole :], batch)
