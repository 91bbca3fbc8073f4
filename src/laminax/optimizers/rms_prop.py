"""RMSProp, which gives each weight a step size of its own."""

import jax.numpy as jnp

from laminax.arguments import require_numbers
from laminax.config import configurable
from laminax.optimizers.base import Array, Multipliers, Optimizer, Params, Patterns, Slots, Step
from laminax.optimizers.formulas import average


@configurable
class RMSProp(Optimizer):
    """Divides each gradient by its recent root mean square (Tieleman and Hinton, 2012).

        v = gamma * v + (1 - gamma) * g**2        v starts at 1
        w -= learning_rate * g / (sqrt(v) + eps)

    >>> RMSProp().init(jnp.zeros(2))
    Array([1., 1.], dtype=float32)
    """

    def __init__(
        self,
        learning_rate: float = 0.001,
        gamma: float = 0.9,
        eps: float = 1e-8,
        clip_grad_norm: float | None = None,
        *,
        frozen: Patterns = (),
        no_decay: Patterns = (),
        lr_multipliers: Multipliers = None,
    ) -> None:
        require_numbers(self, least=0, below=1, gamma=gamma)
        require_numbers(self, above=0, eps=eps)
        super().__init__(
            learning_rate,
            clip_grad_norm,
            frozen=frozen,
            no_decay=no_decay,
            lr_multipliers=lr_multipliers,
            gamma=gamma,
            eps=eps,
        )

    def init(self, weights: Array) -> Slots:
        return jnp.ones_like(weights)

    def update(
        self, step: Step, grads: Array, weights: Array, slots: Slots, opt_params: Params
    ) -> tuple[Array, Slots]:
        square = average(slots, grads**2, opt_params["gamma"])
        return weights - opt_params["learning_rate"] * grads / (jnp.sqrt(square) + opt_params["eps"]), square
