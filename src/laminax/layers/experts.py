"""A sparse mixture of experts (Shazeer et al. 2017; Fedus et al. 2022)."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from laminax import ops
from laminax.arguments import require_counts, require_numbers
from laminax.config import configurable
from laminax.errors import ConfigError
from laminax.layers.activations import Relu
from laminax.layers.base import Layer
from laminax.layers.base.node import POSITIONWISE
from laminax.layers.base.side_outputs import add_loss, log_value
from laminax.layers.combinators import Serial
from laminax.layers.core import Dense
from laminax.layers.core.linear import Affine
from laminax.layers.initializers import NEARLY_ZERO, ScaledInitializer
from laminax.shapes import Features


class _ExpertDense(Affine):
    """A `Dense` for each expert. It takes groups of rows and their experts, and passes the experts on.

    If the experts are None, group `i` goes to expert `i`.
    """

    traits = POSITIONWISE

    def __init__(self, n_experts: int, n_units: int, name: str) -> None:
        # Glorot's rule multiplies both fans by the number of experts, so the scale undoes that.
        glorot = ScaledInitializer(-1, -2, n_experts, "fan_avg", "uniform")
        super().__init__(glorot, NEARLY_ZERO, True, name)
        self._n_in = self._n_out = 2
        self._n_experts, self._n_units = n_experts, n_units

    def init_weights_and_state(self, input_signature: Any) -> None:
        n_experts, width = self._n_experts, input_signature[0].shape[-1]
        self.weights = self.draw_weights((n_experts, width, self._n_units), (n_experts, self._n_units))

    def forward(self, inputs: tuple[Float[Array, "groups rows width"], Any]) -> tuple[jax.Array, Any]:
        groups, experts = inputs
        kernel, bias = self.weights
        if experts is None:
            return ops.contract("gri,gio->gro", groups, kernel) + bias[:, None], None

        def of_group(group: tuple[jax.Array, jax.Array]) -> jax.Array:
            rows, expert = group
            return ops.contract("ri,io->ro", rows, jnp.asarray(kernel)[expert]) + jnp.asarray(bias)[expert]

        # One at a time, since the kernels of all groups at once would be several copies of the weights.
        return jax.lax.map(of_group, (groups, experts)), experts


@configurable
class MixtureOfExperts(Layer):
    """Sends each vector to the `k` of `n_experts` feed-forward blocks that a router scores highest.

    >>> from laminax.shapes import ShapeDtype
    >>> MixtureOfExperts(8, 16, n_experts=4).output_signature(ShapeDtype((2, 5, 8)))
    ShapeDtype((2, 5, 8), float32)

    The output is the sum of the experts' outputs, weighted by the router's probabilities, which are
    renormalised if `k` is above 1. The weights under `experts` have the experts as their first axis, which
    can be sharded.

    In `train` mode an expert takes at most `capacity_factor` times its even share of a batch, earlier
    positions first, and ignores the other vectors. In other modes, or with None, there is no limit.
    `balance` scales an added loss that is 1 when all experts are used equally.
    """

    traits = POSITIONWISE

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        n_experts: int = 8,
        k: int = 2,
        *,
        capacity_factor: float | None = 1.25,
        balance: float = 0.01,
        activation: Callable[[], Layer] = Relu,
        mode: str = "train",
        name: str | None = None,
    ) -> None:
        require_counts(self, d_model=d_model, d_ff=d_ff, n_experts=n_experts, k=k)
        require_numbers(self, above=0, capacity_factor=1 if capacity_factor is None else capacity_factor)
        require_numbers(self, least=0, balance=balance)
        if k > n_experts:
            raise ConfigError(f"MixtureOfExperts cannot choose k={k} of {n_experts} experts.")
        super().__init__(name=name)
        self.router = Dense(n_experts, use_bias=False, name="router")
        self.experts = Serial(
            _ExpertDense(n_experts, d_ff, name="hidden"),  # groups, experts
            activation(),
            _ExpertDense(n_experts, d_model, name="output"),
            name="experts",
        )
        self._n_experts, self._k, self._capacity_factor = n_experts, k, capacity_factor
        self._balance, self._mode = balance, mode

    def forward(self, x: Features) -> Features:
        # Order by position first, so that a vector can never displace one at an earlier position.
        by_position = jnp.moveaxis(x, 0, -2) if x.ndim > 2 else x
        rows = by_position.reshape(-1, x.shape[-1])
        probabilities = jax.nn.softmax(ops.upcast(self.router(rows)))
        gates, choices = jax.lax.top_k(probabilities, self._k)
        gates = gates / gates.sum(axis=1, keepdims=True) if self._k > 1 else gates
        is_chosen = choices.reshape(-1, 1) == jnp.arange(self._n_experts)
        if self.mode == "train" and self._balance:
            evenness = self._n_experts * jnp.sum(is_chosen.mean(axis=0) * probabilities.mean(axis=0))
            add_loss("expert_balance", self._balance * evenness)

        slots, shape, experts = self._slots(choices.ravel(), is_chosen.cumsum(axis=0))
        sources = (
            jnp.zeros(math.prod(shape), int).at[slots].set(jnp.arange(len(slots)) // self._k, mode="drop")
        )
        outputs = self.experts((rows[sources.reshape(shape)], experts))[0].reshape(len(sources), -1)
        chosen = outputs.at[slots.reshape(gates.shape)].get(mode="fill", fill_value=0)
        mixed = (gates[..., None] * chosen).sum(axis=1).reshape(*by_position.shape[:-1], -1)
        return jnp.moveaxis(mixed, -2, 0) if x.ndim > 2 else mixed

    def _slots(
        self, choices: Int[Array, " choices"], counts: Int[Array, "choices experts"]
    ) -> tuple[jax.Array, tuple[int, int], jax.Array | None]:
        """Each choice's slot (out of range if it is dropped), the groups' shape, and each group's expert."""
        n_choices, n_experts = counts.shape
        ranks = jnp.take_along_axis(counts, choices[:, None], axis=1)[:, 0] - 1
        if self.mode == "train" and self._capacity_factor:
            size = min(math.ceil(self._capacity_factor * n_choices / n_experts), n_choices // self._k)
            log_value("expert_overflow", ranks >= size)
            return jnp.where(ranks < size, choices * size + ranks, n_experts * size), (n_experts, size), None
        # An expert fills as many groups as it needs. The group size keeps padding under a fifth.
        size = max(n_choices // (4 * n_experts), 1)
        n_groups, n_own = (n_choices + n_experts * (size - 1)) // size, -(-counts[-1] // size)
        experts = jnp.repeat(jnp.arange(n_experts), n_own, total_repeat_length=n_groups)
        return (n_own.cumsum() - n_own)[choices] * size + ranks, (n_groups, size), experts
