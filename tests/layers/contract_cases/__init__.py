"""The layers that `test_contract.py` holds to one contract: each module here has a table, `CASES`."""

import dataclasses
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass
class Case:
    build: Callable
    inputs: object
    decodes: bool = False  # Position by position along axis 1, it must equal the full pass.
    differentiable: bool = True
    step: float = 1e-6  # Of the finite differences, which are taken in float64.


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def ids(*shape, limit=4, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, limit, shape, dtype=np.int32)


X, Y, Z = (floats(2, 5, 4, seed=seed) for seed in range(3))
TOKENS = ids(2, 5)
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], bool)[:, None, None, :]
WEIGHTS = MASK[:, 0, 0]
PROBABILITIES = 1 / (1 + np.exp(-X[..., 0]))
