"""The supervised training step, repeated over minibatches inside one compiled loop."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from laminax.layers import Layer
from laminax.optimizers import Optimizer
from laminax.supervised.feeds import Batch
from laminax.supervised.objective import Objective
from laminax.supervised.sharding import Placement
from laminax.supervised.state import TrainState
from laminax.supervised.step import TrainStep
from laminax.trees import Tree

Figures: TypeAlias = dict[str, Any]  # Numbers for the log.


class Turn(NamedTuple):
    """What the host tells one iteration."""

    step: Any  # How many environment steps came before it.
    key: Any
    opt_params: Mapping[str, Any]


class Learner:
    """Lowers a loss layer, which gets the model's outputs and the rest of a batch."""

    def __init__(self, model: Layer, loss: Layer, optimizer: Optimizer, placement: Placement) -> None:
        self.step, self._placement = TrainStep(Objective(model, [loss]), optimizer), placement

    def descend(
        self, state: TrainState, turn: Turn, n_updates: Any, batch_at: Callable[[Any, TrainState], Batch]
    ) -> tuple[TrainState, Figures]:
        """Updates on `batch_at(0, state)`, `batch_at(1, state)` and so on. `n_updates` may be traced."""

        def update(index: jax.Array, carry: Tree) -> Tree:
            state, loss_sum, n_applied = carry
            state, report, _ = self.step(state, self.split(batch_at(index, state)), turn.opt_params)
            loss = jnp.where(report.is_applied, report.loss, 0)
            return state, loss_sum + loss, n_applied + report.is_applied

        state, loss_sum, n_applied = jax.lax.fori_loop(0, n_updates, update, (state, 0.0, 0))
        return state, {"loss": loss_sum / n_applied, "updates": n_updates, "skipped": n_updates - n_applied}

    def split(self, arrays: Tree) -> Tree:
        """Asks for rows to be shared out among the devices, where they divide."""
        placement = self._placement

        def of_array(array: jax.Array) -> jax.Array:
            divides = placement.n_devices > 1 and len(array) % placement.n_devices == 0
            return jax.lax.with_sharding_constraint(array, placement.by_rows) if divides else array

        return jax.tree.map(of_array, arrays)
