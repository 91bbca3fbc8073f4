"""The one walk over a tree of layers, and the two views that it gives: nested tuples and paths."""

from __future__ import annotations

import collections
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

import jax

from laminax import trees
from laminax.errors import LayerError
from laminax.trees import Tree

if TYPE_CHECKING:
    from laminax.layers.base.interface import Layer

Kind = Literal["weights", "state"]
KINDS: tuple[Kind, Kind] = ("weights", "state")
EMPTY: tuple[()] = ()


class Node(NamedTuple):
    layer: Layer
    path: str


def walk(root: Layer) -> Iterator[Node]:
    """Each layer once, parents first, under the path of its first use."""
    seen: set[int] = set()

    def visit(layer: Layer, path: str, ordinals: collections.Counter[str]) -> Iterator[Node]:
        if id(layer) in seen:
            return
        seen.add(id(layer))
        if segment := _segment(layer, ordinals):
            path, ordinals = join(path, segment), collections.Counter()
        yield Node(layer, path)
        for child in layer.sublayers:
            yield from visit(child, path, ordinals)

    return visit(root, "", collections.Counter())


def _segment(layer: Layer, ordinals: collections.Counter[str]) -> str:
    is_named = layer.name != layer._kind and not layer.name.startswith(f"{layer._kind}_")
    if is_named and not _fixes_the_name(type(layer).__init__):
        return layer.name
    if layer._is_transparent:
        return ""
    word = layer._kind.partition("(")[0]
    kind = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", word).lower().strip("_")
    ordinals[kind] += 1
    return f"{kind}_{ordinals[kind] - 1}"


@functools.cache
def _fixes_the_name(constructor: Callable[..., None]) -> bool:
    """A user's class that takes no `name` gives all its layers one, which cannot tell their paths apart."""
    takes_name = {"name", "kwargs"} & inspect.signature(constructor).parameters.keys()
    return not constructor.__module__.startswith("laminax.") and not takes_name


def join(path: str, segment: str) -> str:
    return f"{path}/{segment}" if path else segment


def is_empty(value: Tree) -> bool:
    return value is None or (isinstance(value, tuple | list) and not value)


def nest(root: Layer, kind: Kind, own: Callable[[Layer], Tree]) -> Tree:
    """A layer's own values, if it has any, then an entry for each sublayer. A repeated layer is empty."""
    seen: set[int] = set()

    def visit(layer: Layer) -> Tree:
        if id(layer) in seen:
            return EMPTY
        seen.add(id(layer))
        if not _has_entries(layer, kind):
            return own(layer)
        value, children = own(layer), tuple(visit(child) for child in layer.sublayers)
        if kind in layer._unwrapped:
            return children[0]
        return children if is_empty(value) else (value, *children)

    return visit(root)


def unnest(root: Layer, nested: Tree, kind: Kind) -> list[tuple[Layer, Tree]]:
    """The inverse of `nest`: each layer with its own values."""
    found: dict[int, tuple[Layer, Tree]] = {}

    def visit(layer: Layer, value: Tree) -> None:
        if id(layer) in found:
            return
        own, entries = _split(layer, value, kind)
        found[id(layer)] = (layer, own)
        for child, entry in zip(layer.sublayers, entries, strict=True):
            visit(child, entry)

    visit(root, nested)
    return list(found.values())


def _has_entries(layer: Layer, kind: Kind) -> bool:
    """A layer that only keeps, say, a `Relu` in an attribute shows its own values bare, as in Trax."""
    if "_sublayers" in vars(layer):
        return bool(layer.sublayers)
    return any(
        it._has_setup or not is_empty(it._stored[kind]) or (kind == "state" and it._may_be_given_state)
        for it, _ in walk(layer)
        if it is not layer
    )


def _split(layer: Layer, value: Tree, kind: Kind) -> tuple[Tree, Tree]:
    n_children = len(layer.sublayers)
    if kind in layer._unwrapped:
        return EMPTY, [value]
    if is_empty(value) or not _has_entries(layer, kind):
        return EMPTY if is_empty(value) else value, [EMPTY] * n_children
    n_entries = len(value) if isinstance(value, tuple | list) else None
    if n_entries == n_children:
        return EMPTY, value
    if n_entries == n_children + 1 and not (layer._is_transparent and kind == "weights"):
        return value[0], value[1:]
    got = f"a {type(value).__name__}" if n_entries is None else n_entries
    raise LayerError(f"{layer.name} needs one entry of {kind} for each of {n_children} sublayers, got {got}.")


def leaf_paths(node: Node, own: Tree, kind: Kind) -> list[str]:
    """The paths of a layer's own values, in the order of their leaves."""
    keys = list(trees.named_leaves(own))
    names = node.layer.weight_names if kind == "weights" else node.layer.state_names
    return [join(node.path, name or "0") for name in (names if len(names) == len(keys) else keys)]


def by_path(root: Layer, kind: Kind, own: Callable[[Layer], Tree]) -> dict[str, jax.Array]:
    """Every leaf under its path, in the order of the nested view."""
    named: dict[str, jax.Array] = {}
    for node in walk(root):
        value = own(node.layer)
        for path, leaf in zip(leaf_paths(node, value, kind), jax.tree.leaves(value), strict=True):
            if path in named:
                raise LayerError(
                    f'The path "{path}" has the {kind} of two layers. Paths are how weights are saved, '
                    "so give each layer a name of its own, or none."
                )
            named[path] = leaf
    return named


def from_paths(node: Node, like: Tree, kind: Kind, named: dict[str, jax.Array]) -> Tree:
    """A layer's own values, with each leaf that `named` holds in place of the one in `like`."""
    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, map(named.get, leaf_paths(node, like, kind), leaves))


def assign(root: Layer, kind: Kind, named: dict[str, jax.Array]) -> None:
    """Stores on each layer those of its leaves that `named` holds."""
    for node in walk(root):
        node.layer._stored = node.layer._stored | {
            kind: from_paths(node, node.layer._stored[kind], kind, named)
        }
