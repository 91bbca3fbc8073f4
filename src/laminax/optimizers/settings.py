"""Checks of the values that optimizers are built with."""

import math
from typing import Any

from laminax.arguments import is_number
from laminax.errors import ConfigError

_RANGES = {
    "at least 0": lambda value: 0 <= value < math.inf,
    "above 0": lambda value: value > 0,
    "at least 0 and below 1": lambda value: 0 <= value < 1,
    "from 0 to 1": lambda value: 0 <= value <= 1,
}


def require(owner: object, wanted: str, **settings: Any) -> None:
    """Refuses any setting that is not a number in the wanted range."""
    for name, value in settings.items():
        if not (is_number(value) and _RANGES[wanted](value)):
            hint = " Give a schedule to the task, as lr_schedule." if callable(value) else ""
            raise ConfigError(
                f"{type(owner).__name__}.{name} must be a number, {wanted}, got {value!r}.{hint}"
            )


def as_patterns(owner: object, name: str, value: Any) -> tuple[str, ...]:
    """One path pattern, several or None, as a tuple."""
    patterns = tuple(value) if isinstance(value, list | tuple | set) else () if value is None else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(
            f'{type(owner).__name__}.{name} takes path patterns such as ["embedding", "block_*/bias"],'
            f" got {value!r}."
        )
    return patterns
