"""Lion, which keeps one slot and moves every weight by the same amount."""

import jax.numpy as jnp

from laminax.arguments import require_numbers
from laminax.config import configurable
from laminax.optimizers.base import Array, Multipliers, Optimizer, Params, Patterns, Slots, Step
from laminax.optimizers.formulas import average, decayed


@configurable
class Lion(Optimizer):
    """Steps by the sign of the momentum (Chen et al., 2023).

        w -= learning_rate * (sign(b1 * m + (1 - b1) * g) + weight_decay * w)
        m = b2 * m + (1 - b2) * g

    >>> Lion(weight_decay=0.5).opt_params
    {'learning_rate': 0.0001, 'weight_decay': 0.5, 'b1': 0.9, 'b2': 0.99}
    """

    def __init__(
        self,
        learning_rate: float = 0.0001,
        weight_decay: float = 0.0,
        b1: float = 0.9,
        b2: float = 0.99,
        *,
        clip_grad_norm: float | None = None,
        frozen: Patterns = (),
        no_decay: Patterns = (),
        lr_multipliers: Multipliers = None,
    ) -> None:
        require_numbers(self, least=0, weight_decay=weight_decay)
        require_numbers(self, least=0, below=1, b1=b1, b2=b2)
        super().__init__(
            learning_rate,
            clip_grad_norm,
            frozen=frozen,
            no_decay=no_decay,
            lr_multipliers=lr_multipliers,
            weight_decay=weight_decay,
            b1=b1,
            b2=b2,
        )

    def init(self, weights: Array) -> Slots:
        return jnp.zeros_like(weights)

    def update(
        self, step: Step, grads: Array, weights: Array, slots: Slots, opt_params: Params
    ) -> tuple[Array, Slots]:
        move = opt_params["learning_rate"] * jnp.sign(average(slots, grads, opt_params["b1"]))
        return decayed(weights, opt_params) - move, average(slots, grads, opt_params["b2"])
