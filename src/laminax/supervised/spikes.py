"""Skipping steps whose loss is far above the recent ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from laminax.arguments import require_counts, require_numbers
from laminax.config import configurable

__all__ = ["SpikeFilter"]

_LARGEST_SQUARE = 1e36  # An infinite variance would never decay.


@configurable
@dataclasses.dataclass(frozen=True)
class SpikeFilter:
    """For `Loop.skip_spikes`: a spike is a loss over `threshold` deviations above the moving mean.

    The moving mean and variance decay by `decay` at each step, and a spike enters them clipped to the
    threshold. So one spike hardly moves them, and a loss that stays high is soon accepted. The first
    `n_burn_in_steps` are never skipped, and are clipped only if they also exceed the mean many times over.
    """

    threshold: float = 6.0
    decay: float = 0.98
    n_burn_in_steps: int = 100

    def __post_init__(self) -> None:
        require_numbers(self, above=1, threshold=self.threshold)
        require_numbers(self, above=0, below=1, decay=self.decay)
        require_counts(self, least=2, n_burn_in_steps=self.n_burn_in_steps)

    def initial_moments(self) -> jax.Array:
        """How many losses it has seen, their mean and their variance."""
        return jax.device_put(np.zeros(3, np.float32))

    def judge(self, moments: jax.Array, loss: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Whether a finite loss is a spike, and the moments after it."""
        count, mean, variance = moments
        # The first loss had nothing to be clipped against, so the first two are taken in rising order.
        pair = jnp.stack([mean, loss])
        mean, loss = jnp.where(count == 1, pair.sort(), pair)
        # With no floor, a loss that had been constant would never be allowed to rise.
        limit = self.threshold * jnp.maximum(jnp.sqrt(variance), 1e-3 * jnp.abs(mean) + 1e-12)
        is_ready = count >= self.n_burn_in_steps
        widest = jnp.where(is_ready, limit, jnp.maximum(limit, self.threshold * jnp.abs(mean)))
        gap = jnp.where(count > 0, jnp.minimum(loss - mean, widest), loss)
        share, square = jnp.maximum(1 - self.decay, 1 / (count + 1)), jnp.minimum(gap**2, _LARGEST_SQUARE)
        moments = jnp.stack([count + 1, mean + share * gap, (1 - share) * (variance + share * square)])
        return is_ready & (loss - mean > limit), moments
