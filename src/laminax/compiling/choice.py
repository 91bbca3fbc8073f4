"""`jit`, and its choice between one executable and several."""

import collections
import contextlib
import dataclasses
import functools
import gc
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state, jaxpr_as_fun
from jax.sharding import NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from laminax.compiling import keys, parts, store
from laminax.compiling.graph import Graph
from laminax.config import registry

# Each array that a part takes costs the host some microseconds. So a program is cut only if it is deep and
# it moves enough bytes to hide that, or if it is so long that XLA would take a minute over it.
_MIN_DEPTH = 6
_MIN_BYTES_AN_INPUT = 2**21
_MAX_OPS = 32_000
_MIN_ARRAYS_TO_STORE = 64  # A function of fewer is traced in about the time that its key takes.

with jax.core.eval_context():
    _NO_TRANSFORM = get_opaque_trace_state()


def jit(
    function: Callable[..., Any], *, donate_argnums: int | Sequence[int] = (), out_shardings: Any = None
) -> Any:
    """`jax.jit`, except that on one CPU device a stretch of the program that repeats is compiled once.

    >>> jit(lambda x: x + 1)(2).tolist()
    3

    Each trace decides by itself whether that pays, so no result depends on earlier calls. While JAX's
    compilation cache is on, a later process also skips the tracing. Arguments are positional.
    """
    options: dict[str, Any] = {"donate_argnums": donate_argnums}
    options |= {} if out_shardings is None else {"out_shardings": out_shardings}
    if jax.device_count() > 1 or jax.default_backend() != "cpu":
        return jax.jit(function, **options)
    return _Compiled(function, options)


class _HasPlan(Exception):
    """Stops `jax.jit` from compiling a trace whole."""


class _Compiled:
    """Until a trace is worth cutting or storing, a call is that of a plain `jax.jit`, and costs no more."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        inner = jax.jit(function, donate_argnums=options["donate_argnums"], inline=True)
        sharding = _replicated_like(options.get("out_shardings"))
        plans: dict[Hashable, _Plan | _Runnable] = {}  # By the id of their jaxpr, or by their file.

        def plan_for(*arguments: Any) -> _Plan | _Runnable | None:
            with _garbage_collection_paused():
                path = _file_for(function, options, arguments)
                if path and (stored := store.load(path)):
                    return plans.setdefault(path, stored)
                n_calls, traced = registry.count_calls(), inner.trace(*arguments)
                if id(traced.jaxpr) not in plans:
                    # A trace that reads gin's bindings, or that changes an object, is made every time.
                    if path and (
                        registry.count_calls() > n_calls
                        or not keys.covers(traced.jaxpr)
                        or path != _file_for(function, options, arguments)
                    ):
                        path = None
                    if not (plan := _Plan(traced, sharding, path)).path and not plan.pays:
                        return None
                    plans[id(traced.jaxpr)] = plan
                return plans[id(traced.jaxpr)]

        # JAX's cache knows all that a trace depends on. This result holds no array, so nothing is computed.
        cached_plan_for = self._plan_for = jax.jit(plan_for)

        def whole(*arguments: Any) -> Any:
            if cached_plan_for(*arguments):
                raise _HasPlan
            return inner(*arguments)

        self._function, self._inner, self._plans = function, inner, plans
        self._whole: Any = jax.jit(whole, **options)
        self.eval_shape = inner.eval_shape

    def __call__(self, *arguments: Any) -> Any:
        if jax.config.jax_disable_jit:
            return self._function(*arguments)
        if not self._plans:
            try:
                return self._whole(*arguments)
            except _HasPlan:
                pass
        # Under a transform, a function may close over tracers although its arguments hold none.
        if get_opaque_trace_state() != _NO_TRANSFORM or jax.debug_nans.value or jax.debug_infs.value:
            return self._inner(*arguments)
        if (plan := self._plan_for(*arguments)) is None:
            return self._whole(*arguments)
        return plan(*arguments)

    def _cache_size(self) -> int:
        return self._whole._cache_size() + len(self._plans)


def _file_for(function: Callable[..., Any], options: dict[str, Any], arguments: Any) -> Path | None:
    """Where the program for these arguments is stored, if it can be."""
    leaves, structure = jax.tree.flatten(arguments)
    if len(leaves) < _MIN_ARRAYS_TO_STORE or not (folder := store.folder()):
        return None
    key = keys.digest(function, _Plan, repr(options), structure, [repr(jax.typeof(it)) for it in leaves])
    return folder / f"{key}.program" if key else None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Runnable:
    program: Callable[..., list[jax.Array]]
    out_tree: Any

    def __call__(self, *arguments: Any) -> Any:
        return jax.tree.unflatten(self.out_tree, self.program(*jax.tree.leaves(arguments)))


@jax.tree_util.register_static
class _Plan:
    """One trace of a function, which is compiled at its first call, and then stored if it has a `path`."""

    def __init__(self, traced: Any, sharding: Sharding, path: Path | None = None) -> None:
        self.traced, self._sharding, self._graph = traced, sharding, Graph(traced.jaxpr)
        self.path = path

    def __call__(self, *arguments: Any) -> Any:
        return self._runnable(*arguments)

    @functools.cached_property
    def pays(self) -> bool:
        graph = self._graph
        if self.traced.jaxpr.effects or not (graph.repeats or graph.choices):
            return False
        n_ops = n_inputs = n_bytes = depth = 0
        for it in (graph, *itertools.chain(*graph.choices.values())):
            moved = (
                it.avals[value] for op in it.ops if not op.is_view for value in (*op.inputs, *op.outputs)
            )
            n_bytes += sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in moved)
            for start, length, count in it.repeats:
                ops = it.ops[start : start + length]
                inputs = {value for op in ops for value in op.inputs}.difference(*(op.outputs for op in ops))
                n_ops, depth = n_ops + count * length, max(depth, count)
                n_inputs += count * sum(value not in it.constants for value in inputs)
        return n_ops > _MAX_OPS or (depth >= _MIN_DEPTH and n_bytes > _MIN_BYTES_AN_INPUT * n_inputs)

    @functools.cached_property
    def _runnable(self) -> _Runnable:
        compiler = parts.Compiler(self._sharding, self.path.parent if self.path else None)
        with _garbage_collection_paused():
            program = self._in_parts(compiler) if self.pays else self._whole(compiler)
            runnable = _Runnable(program, self.traced.out_tree)
            if self.path:
                store.save(self.path, runnable)
        return runnable

    def _whole(self, compiler: parts.Compiler) -> Callable[..., Any]:
        """The operations that `jax.jit` would compile, so the results have the same bits."""
        jaxpr, arguments = self.traced.jaxpr, jax.tree.leaves(self.traced.args_info)
        donated = [index for index, it in enumerate(arguments) if it.donated]
        return compiler.compile(compiler.lower(jaxpr_as_fun(jaxpr), jaxpr.in_avals, donated))

    def _in_parts(self, compiler: parts.Compiler) -> parts.Program:
        graph = self._graph
        free: dict[Any, collections.deque[int]] = collections.defaultdict(collections.deque)
        for index, value in enumerate(graph.outputs):
            free[graph.avals[value].shape, graph.avals[value].dtype].append(index)
        # As in JAX, a donated argument becomes the first result of its shape that is still free.
        reuse = {
            index: results.popleft()
            for index, it in enumerate(jax.tree.leaves(self.traced.args_info))
            if it.donated and (results := free[it.shape, it.dtype])
        }
        return parts.Partition(graph, reuse).compile(compiler)


def _replicated_like(shardings: Any) -> Sharding:
    """On one device all shardings mean the same, but an array's type names its mesh."""
    mesh = next((it.mesh for it in jax.tree.leaves(shardings) if isinstance(it, NamedSharding)), None)
    return NamedSharding(mesh, PartitionSpec()) if mesh else make_single_device_sharding(jax.devices()[0])


@contextlib.contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Tracing makes many objects that last, so the collector would search the whole heap again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
