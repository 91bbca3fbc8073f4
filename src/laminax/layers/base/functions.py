"""Layers made from plain functions, and a quick check for any new layer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from laminax import shapes
from laminax.errors import ConfigError, LayerError
from laminax.layers.base.interface import Layer
from laminax.layers.base.node import Traits
from laminax.trees import Tree


class PureLayer(Layer):
    """A layer with no weights or state. `forward_fn` takes the inputs as `forward` does."""

    def __init__(
        self,
        forward_fn: Callable[[Any], Any],
        n_in: int = 1,
        n_out: int = 1,
        name: str = "PureLayer",
        *,
        traits: Traits | None = None,
    ) -> None:
        super().__init__(n_in, n_out, name)
        if traits:
            self.traits = traits
        self._forward_fn = forward_fn

    @property
    def _kind(self) -> str:
        return self._name

    def forward(self, inputs: Any, weights: Tree = ()) -> Any:
        return self._forward_fn(inputs)


def Fn(
    name: str | Callable[..., Any] | None = None,
    f: Any = None,
    n_out: int | None = 1,
    *,
    n_in: int | None = None,
    traits: Traits | None = None,
) -> Layer:
    """A layer that calls `f` with one argument for each input.

    >>> Fn("SumAndDifference", lambda a, b: (a + b, a - b), n_out=2)((5, 3))
    (8, 2)

    The older `Fn(f, n_in=None, n_out=None)` works too; it finds `n_out` by tracing `f`.
    """
    if not isinstance(name, str):
        if name is not None:
            f, n_in = name, n_in if f is None else f
        n_in = _count_arguments(f) if n_in is None else n_in
        name, n_out = "F", _count_outputs(f, n_in) if n_out in (None, 1) else n_out
    if not callable(f):
        raise ConfigError(f'Fn("{name}", f) needs a function, got {f!r}.')
    n_in = _count_arguments(f) if n_in is None else n_in
    return PureLayer(
        functools.partial(_spread, f, n_in), n_in, 1 if n_out is None else n_out, name, traits=traits
    )


def _spread(f: Callable[..., Any], n_in: int, inputs: Any) -> Any:
    return f(inputs) if n_in == 1 else f(*inputs) if n_in else f()


def _count_arguments(f: Callable[..., Any]) -> int:
    if hasattr(f, "nin"):  # A ufunc, such as jnp.maximum.
        return f.nin
    parameters = inspect.signature(f).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        raise ConfigError("Fn cannot count the inputs of a function that takes *args. Give n_in.")
    return sum(
        parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and parameter.default is parameter.empty
        for parameter in parameters
    )


def _count_outputs(f: Callable[..., Any], n_in: int) -> int:
    try:
        outputs = jax.eval_shape(f, *shapes.as_abstract([shapes.ShapeDtype((2, 2))] * n_in))
    except Exception:  # It needs other shapes. If 1 is wrong, its first call in a combinator says so.
        return 1
    return len(outputs) if isinstance(outputs, tuple | list) else 1


def layer(n_in: int = 1, n_out: int = 1) -> Callable[[Callable[..., Any]], Callable[..., Layer]]:
    """Turns `f(x, **kwargs)` into a constructor that takes the keyword arguments.

    >>> @layer()
    ... def Times(x, factor=2, **unused_kwargs):
    ...     return x * factor
    >>> Times(factor=3)(5)
    15
    """

    def decorate(f: Callable[..., Any]) -> Callable[..., Layer]:
        @functools.wraps(f, updated=())
        def construct(**kwargs: Any) -> Layer:
            return PureLayer(functools.partial(f, **kwargs), n_in, n_out, f.__name__)

        return construct

    return decorate


def check_shape_agreement(layer: Layer, input_signature: Tree) -> Tree:
    """Runs the layer on random input, checks it against the inferred signature, and returns the shapes.

    >>> from laminax.layers import Dense
    >>> check_shape_agreement(Dense(5), shapes.ShapeDtype((2, 3)))
    (2, 5)
    """
    generator = np.random.default_rng(0)

    def draw(leaf: shapes.ShapeDtype) -> np.ndarray:
        is_whole = leaf.dtype.kind in "biu"  # 0 and 1 are valid as tokens, labels and masks.
        values = generator.integers(0, 2, leaf.shape) if is_whole else generator.uniform(-1, 1, leaf.shape)
        return np.asarray(values).astype(leaf.dtype)

    inferred = layer.output_signature(input_signature)
    layer.init(input_signature)
    outputs, _ = layer.forward_with_state(jax.tree.map(draw, input_signature))
    real = jax.tree.map(lambda leaf: leaf.shape, shapes.signature(outputs))
    if real != jax.tree.map(lambda leaf: leaf.shape, inferred):
        raise LayerError(
            f"{layer.name} gave {shapes.describe(outputs)}, but its signature is {shapes.describe(inferred)}."
        )
    return real
