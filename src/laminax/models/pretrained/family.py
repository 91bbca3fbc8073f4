"""A family of checkpoints: the tables that say how its settings and weights are named outside laminax."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from laminax.errors import CheckpointError
from laminax.layers import FastGelu, Gelu, Layer, Relu, Swish, Tanh

ACTIVATIONS: dict[str, Callable[[], Layer]] = {
    "gelu": Gelu,
    "gelu_new": FastGelu,
    "gelu_fast": FastGelu,
    "gelu_pytorch_tanh": FastGelu,
    "relu": Relu,
    "silu": Swish,
    "swish": Swish,
    "tanh": Tanh,
}


class Place(NamedTuple):
    """Where an outside array goes. With several paths, they share its last axis equally."""

    paths: tuple[str, ...]
    is_transposed: bool = False


Places = dict[str, Place]


def table(theirs: str, ours: str) -> Places:
    return {f"{theirs}.weight": Place((f"{ours}/table",))}


def norm(theirs: str, ours: str) -> Places:
    return {f"{theirs}.weight": Place((f"{ours}/scale",)), f"{theirs}.bias": Place((f"{ours}/bias",))}


def dense(theirs: str, *ours: str, is_transposed: bool = True) -> Places:
    """PyTorch keeps a linear layer's kernel as `[outputs, inputs]`."""
    return {
        f"{theirs}.weight": Place(tuple(f"{layer}/kernel" for layer in ours), is_transposed),
        f"{theirs}.bias": Place(tuple(f"{layer}/bias" for layer in ours)),
    }


@dataclasses.dataclass(frozen=True)
class Family:
    """Everything that the importer and the exporter know of one architecture."""

    build: Callable[..., Layer]
    settings: Mapping[str, tuple[str, Any]]  # Our argument: its name in config.json, and the default there.
    fixed: Mapping[str, Any]  # Settings of config.json, with the one value that is implemented.
    tasks: Mapping[str, str]  # Each task's class in `transformers`. The first needs no head.
    prefix: str  # Before the names of the body's arrays, in a checkpoint that has a head.
    body: Callable[[int], Places]  # From the number of layers.
    heads: Mapping[str, Places]  # By task.
    respellings: Mapping[str, str]  # Patterns in older names, and what replaces each, in order.
    skipped: Mapping[str, str]  # Patterns in the names of arrays that hold no weight, and why.

    def read_settings(self, config: Mapping[str, Any], source: str) -> dict[str, Any]:
        """Our constructor's arguments, with the activation by name."""
        for name, value in self.fixed.items():
            if config.get(name, value) not in (value, None):
                raise unsupported(source, name, config[name], [value])
        settings = {}
        for ours, (theirs, default) in self.settings.items():
            value = settings[ours] = default if config.get(theirs) is None else config[theirs]
            if isinstance(default, str):
                if value not in list(ACTIVATIONS):
                    raise unsupported(source, theirs, value, ACTIVATIONS)
            elif value is not None and not isinstance(value, int | float if type(default) is float else int):
                raise CheckpointError(f"{source} sets {theirs} to {json.dumps(value)}, which cannot be used.")
        return settings

    def respell(self, name: str) -> str:
        """An array's name as the tables have it."""
        for pattern, replacement in self.respellings.items():
            name = re.sub(pattern, replacement, name)
        return name.removeprefix(self.prefix)

    def reason_to_skip(self, name: str) -> str | None:
        return next((why for pattern, why in self.skipped.items() if re.search(pattern, name)), None)


def to_ours(name: str, array: np.ndarray, place: Place) -> dict[str, np.ndarray]:
    # TensorFlow's kernels, unlike its other matrices, already lie as ours do.
    array = array.T if place.is_transposed and not name.endswith("/kernel") else array
    return dict(zip(place.paths, np.array_split(np.atleast_1d(array), len(place.paths), -1), strict=True))


def to_theirs(weights: Mapping[str, np.ndarray], place: Place) -> np.ndarray:
    array = np.concatenate([weights[path] for path in place.paths], axis=-1)
    return array.T if place.is_transposed else array


def unsupported(
    source: str, name: str, value: Any, known: Iterable[Any], advice: str = ""
) -> CheckpointError:
    choices = ", ".join(map(json.dumps, known))
    return CheckpointError(
        f"{source} sets {name} to {json.dumps(value)}, but laminax implements only {choices}.{advice}"
    )
