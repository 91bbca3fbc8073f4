"""What an environment takes as actions. Spaces are told apart by name, so Gymnasium's count as ours do."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Discrete:
    """The whole numbers from 0 to `n - 1`.

    >>> Discrete(2).shape
    ()
    """

    n: int
    shape = ()


@dataclasses.dataclass(frozen=True)
class Box:
    """Arrays of floats between two bounds.

    >>> Box(-1, 1, (2,)).dtype
    dtype('float32')
    """

    low: Any
    high: Any
    shape: tuple[int, ...]
    dtype = np.dtype(np.float32)


def is_a(space: Any, *kinds: str) -> bool:
    return any(base.__name__ in kinds for base in type(space).__mro__)


def for_environment(actions: Any, space: Any) -> Any:
    """A distribution's points as a space's actions: a Gaussian has no bounds, and categories start at 0."""
    if is_a(space, "Box"):
        return actions.clip(space.low, space.high).astype(space.dtype)
    return actions + getattr(space, "start", 0)
