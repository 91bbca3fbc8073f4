"""A layer, an optimizer, a model and data of your own, which `custom_parts.gin` configures.

laminax train examples/custom_parts.gin --output-dir run
"""

import jax.numpy as jnp
import numpy as np

from laminax import configurable, data, optimizers
from laminax import layers as tl


@configurable
class Snake(tl.Layer):
    """`x + sin²(ax) / a`, an activation with a trained frequency for each feature (Ziyin et al. 2020)."""

    weight_names = ("frequency",)

    def __init__(self, initial_frequency=1.0):
        super().__init__()
        self._initial_frequency = initial_frequency

    def init_weights_and_state(self, input_signature):
        self.weights = np.full(input_signature.shape[-1], self._initial_frequency, np.float32)

    def forward(self, x):
        return x + jnp.sin(self.weights * x) ** 2 / self.weights


@configurable
class Signum(optimizers.Optimizer):
    """Steps by the sign of the gradient's moving average (Bernstein et al. 2018)."""

    def __init__(self, learning_rate=0.01, momentum=0.9):
        super().__init__(learning_rate, momentum=momentum)

    def init(self, weights):
        return jnp.zeros_like(weights)

    def update(self, step, grads, weights, slots, opt_params):
        average = opt_params["momentum"] * slots + (1 - opt_params["momentum"]) * grads
        return weights - opt_params["learning_rate"] * jnp.sign(average), average


@configurable
def CurveFitter(width=16):
    return tl.Serial(tl.Dense(width), Snake(), tl.Dense(1))


@configurable
def sine_wave(batch_size=64):
    x = np.linspace(-3, 3, 1000, dtype=np.float32)[:, None]
    points = data.Examples((x, np.sin(2 * x), np.ones_like(x)), shuffle=True, repeat=True)
    return data.Inputs(data.Serial(points, data.Batch(batch_size)))
