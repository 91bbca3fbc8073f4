"""Pieces of arithmetic that several optimizers share."""

from laminax.optimizers.base import Array, Params


def average(old: Array, new: Array, decay: Array) -> Array:
    """One step of an exponential moving average."""
    return decay * old + (1 - decay) * new


def decayed(weights: Array, opt_params: Params) -> Array:
    """The weights after a decay that follows the learning rate."""
    return (1 - opt_params["learning_rate"] * opt_params["weight_decay"]) * weights
