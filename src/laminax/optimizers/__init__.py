"""Optimizers: rules that move a tree of weights against its gradients."""

from laminax.optimizers.adafactor import Adafactor
from laminax.optimizers.adam import AdaBelief, Adam, AdamW
from laminax.optimizers.base import Optimizer
from laminax.optimizers.lion import Lion
from laminax.optimizers.optax_wrapper import OptaxOptimizer
from laminax.optimizers.rms_prop import RMSProp
from laminax.optimizers.sgd import SGD, SGLD, Momentum
from laminax.optimizers.sm3 import SM3

__all__ = [
    "SGD",
    "SGLD",
    "SM3",
    "AdaBelief",
    "Adafactor",
    "Adam",
    "AdamW",
    "Lion",
    "Momentum",
    "OptaxOptimizer",
    "Optimizer",
    "RMSProp",
]
