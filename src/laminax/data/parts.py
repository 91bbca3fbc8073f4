"""The parts of an example, which is a tuple, a dict or one bare array."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from laminax.data.streams import Example
from laminax.errors import DataError


def part_of(example: Example, key: Any) -> Any:
    try:
        return example[key]
    except (IndexError, KeyError, TypeError):
        keys = list(example if isinstance(example, Mapping) else range(len(example)))
        raise DataError(f"An example has no part {key!r}. Its parts are {keys}.") from None


def length_of(example: Example, keys: Sequence[Any] | None, axis: int) -> int:
    """The longest of an example's parts at `keys`: by default its first two, or all of a dict's."""
    if isinstance(example, Mapping | tuple | list):
        if keys is None:
            keys = list(example) if isinstance(example, Mapping) else range(min(len(example), 2))
        shapes = [np.shape(part_of(example, key)) for key in keys]
    else:
        shapes = [np.shape(example)]
    if lengths := [shape[axis] for shape in shapes if -len(shape) <= axis < len(shape)]:
        return max(lengths)
    raise DataError(f"An example has no length on axis {axis}: the parts measured have shapes {shapes}.")


def change_parts(example: Example, settings: Any, change: Callable[[Any, Any], Any]) -> Example:
    """Applies `change(part, settings[key])` at each key. A bare array is part 0, or takes a bare setting."""
    if not isinstance(example, Mapping | tuple | list):
        by_key = settings if isinstance(settings, Mapping) else {0: settings}
        return change_parts((example,), by_key, change)[0]
    if not isinstance(settings, Mapping):
        raise DataError(f"An example has several parts, so say which to change: {{0: {settings!r}}}.")
    changed: Any = dict(example) if isinstance(example, Mapping) else list(example)
    for key, setting in settings.items():
        changed[key] = change(part_of(example, key), setting)
    return changed if isinstance(example, Mapping) else tuple(changed)
