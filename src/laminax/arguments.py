"""Types and checks for the arguments that every room takes."""

import os
from typing import Any, TypeAlias

import numpy as np

from laminax.errors import ConfigError

PathLike: TypeAlias = str | os.PathLike[str]


def is_number(value: Any) -> bool:
    """Whether a value is a Python number, or a NumPy or JAX scalar."""
    if hasattr(value, "dtype"):
        return np.ndim(value) == 0 and value.dtype.kind in "iuf"
    return isinstance(value, int | float) and not isinstance(value, bool)


def require_counts(owner: str, /, least: int = 1, **counts: Any) -> None:
    """Refuses any of the named values that is not a whole number of at least `least`."""
    for name, count in counts.items():
        if not (is_number(count) and np.asarray(count).dtype.kind != "f" and count >= least):
            raise ConfigError(
                f"{owner} needs {name} to be a whole number of at least {least}, got {count!r}."
            )
