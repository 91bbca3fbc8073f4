"""Running a traced program as parts that the host calls in turn. Equal parts share one executable.

XLA compiles a copy of a function for each call of it, and several of its passes take time that grows with the
square of a program's length. A `scan` over the blocks avoids that, but copies all that their gradients need.
"""

import collections
import concurrent.futures
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from laminax.compiling import store
from laminax.compiling.graph import Graph, Op, constant_key


@dataclasses.dataclass(frozen=True)
class Compiler:
    """For functions of flat arrays on one device. With a `folder`, it keeps the executables there."""

    sharding: Sharding
    folder: Path | None

    def lower(self, function: Any, avals: Iterable[Any], donated: Sequence[int]) -> jax.stages.Lowered:
        def named(*arguments: Any) -> Any:
            return function(*arguments)

        named.__name__ = store.fresh_name() if self.folder else "part"
        like = functools.partial(jax.ShapeDtypeStruct, sharding=self.sharding)
        jitted = jax.jit(named, donate_argnums=donated, out_shardings=self.sharding)
        return jitted.lower(*(like(it.shape, it.dtype, weak_type=it.weak_type) for it in avals))

    def compile(self, lowered: jax.stages.Lowered) -> Callable[..., Any]:
        return store.compiled(lowered, self.folder) if self.folder else lowered.compile()


class _Call(NamedTuple):
    run: Callable[..., Any]
    inputs: list[int]
    outputs: list[int]
    last_used: list[int]


@dataclasses.dataclass(frozen=True)
class Program:
    """Compiled parts, and the values that pass between them. It holds no operations, so it can be stored."""

    inputs: Sequence[int]
    constants: dict[int, jax.Array]
    calls: list[_Call]
    outputs: Sequence[int]
    copied: list[int]  # Each result must be an array of its own, since the caller may donate it.
    sharding: Sharding

    def __call__(self, *arguments: Any) -> list[jax.Array]:
        values = self.constants | dict(zip(self.inputs, arguments, strict=True))
        for call in self.calls:
            values.update(zip(call.outputs, call.run(*[values[it] for it in call.inputs]), strict=True))
            for value in call.last_used:
                values.pop(value, None)
        results = [values[it] for it in self.outputs]
        for index in self.copied:
            results[index] = jax.device_put(results[index], self.sharding, may_alias=False)
        return results


@dataclasses.dataclass
class _Part:
    ops: list[Op]
    inputs: list[int]
    outputs: list[int]
    n_reused: int  # This many of the first inputs are overwritten by the first outputs.
    last_used: list[int]  # No later part needs these values.
    branches: Sequence["Partition"] = ()  # Of a `cond`, which has these in place of operations.
    executable: Any = None

    def key(self) -> Hashable:
        """Equal for parts that compute the same function of their inputs."""
        made = itertools.chain(self.inputs, *(op.outputs for op in self.ops))
        numbers = {value: index for index, value in enumerate(made)}
        used = itertools.chain(*(op.inputs for op in self.ops), self.outputs)
        return tuple(op.kind for op in self.ops), tuple(numbers[it] for it in used), self.n_reused


class Partition:
    """A graph, cut at its repeats. `reuse` says which inputs may be overwritten, and by which outputs."""

    def __init__(self, graph: Graph, reuse: Mapping[int, int]) -> None:
        self._graph, self._reuse = graph, reuse
        self._parts: list[_Part] = []
        predecessors = {graph.outputs[result]: graph.inputs[index] for index, result in reuse.items()}
        self._cut({old: new for new, old in predecessors.items()})

    def compile(self, compiler: Compiler) -> Program:
        """XLA's passes use one core for a program, so several programs are compiled at once."""
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [(equal, pool.submit(compiler.compile, it)) for equal, it in self._lowered(compiler)]
        for equal, job in jobs:
            for part in equal:
                part.executable = job.result()
        return self._program(compiler.sharding)

    def _program(self, sharding: Sharding) -> Program:
        graph, calls, constants = self._graph, [], {}
        for part in self._parts:
            branches = [it._program(sharding) for it in part.branches]
            run = functools.partial(_run_branch, branches) if branches else part.executable
            calls.append(_Call(run, part.inputs, part.outputs, part.last_used))
        for value in graph.constants.keys() & itertools.chain(graph.outputs, *(it.inputs for it in calls)):
            constant = graph.constants[value]
            if not isinstance(constant, jax.Array):
                constant = np.asarray(constant, graph.avals[value].dtype)
            constants[value] = jax.device_put(constant, sharding)
        own = {it for call in calls for it in call.outputs} | {graph.inputs[index] for index in self._reuse}
        first = {value: index for index, value in reversed(list(enumerate(graph.outputs)))}
        copied = [index for index, it in enumerate(graph.outputs) if it not in own or first[it] < index]
        return Program(graph.inputs, constants, calls, graph.outputs, copied, sharding)

    def _cut(self, successors: Mapping[int, int]) -> None:
        """Makes the parts from the last to the first, so that each knows what the later ones need."""
        graph, choices = self._graph, self._graph.choices
        cuts = {0, len(graph.ops), *choices, *(index + 1 for index in choices)}
        cuts.update(cut for repeat in graph.repeats for cut in repeat.cuts)
        arrays = {*graph.outputs, *(it for index in choices for it in graph.ops[index].inputs)}
        views = _views(graph, arrays)
        needed = set(graph.outputs)
        for start, end in reversed(list(itertools.pairwise(sorted(cuts)))):
            made = dict.fromkeys(it for op in graph.ops[start:end] for it in op.outputs if it in needed)
            if not made:
                continue
            ops, inputs = _needed_for(made, graph.ops[start:end], views)
            last_used = [it for it in inputs if it not in needed]
            reused = {it: successors[it] for it in last_used if successors.get(it) in made}
            needed.update(inputs)
            if start in choices:
                op = graph.ops[start]
                branches = _cut_branches(op, choices[start], reused)
                self._parts.append(_Part([], op.inputs, op.outputs, 0, last_used, branches))
            else:
                inputs, outputs = _unique([*reused, *inputs]), _unique([*reused.values(), *made])
                self._parts.append(_Part(ops, inputs, outputs, len(reused), last_used))
        self._parts.reverse()

    def _lowered(self, compiler: Compiler) -> Iterator[tuple[list[_Part], Any]]:
        """Each set of equal parts, with their program. A constant that differs among them is an argument."""
        graph, groups = self._graph, collections.defaultdict(list)
        for part in self._parts:
            if part.ops:
                groups[part.key()].append(part)
        for equal in groups.values():
            first, fixed = equal[0], {}
            for at, column in enumerate(zip(*(part.inputs for part in equal), strict=True)):
                keys = {constant_key(graph.constants[it]) if it in graph.constants else None for it in column}
                if len(keys) == 1 and None not in keys:
                    fixed[at] = graph.constants[column[0]]
            constants = {first.inputs[at]: it for at, it in fixed.items()}
            for part in equal:
                part.inputs = [it for at, it in enumerate(part.inputs) if at not in fixed]
            yield equal, self._lower(first, constants, compiler)
        for part in self._parts:
            for branch in part.branches:
                yield from branch._lowered(compiler)

    def _lower(self, part: _Part, constants: Mapping[int, Any], compiler: Compiler) -> Any:
        def run_part(*arguments: Any) -> list[Any]:
            values = {**constants, **dict(zip(part.inputs, arguments, strict=True))}
            for eqn, _, inputs, outputs in part.ops:
                primitive = eqn.primitive
                with eqn.ctx.manager:
                    results = primitive.bind(
                        *map(values.get, inputs), **primitive.get_bind_params(eqn.params)
                    )
                values.update(zip(outputs, results if primitive.multiple_results else [results], strict=True))
            return [values[it] for it in part.outputs]

        avals = (self._graph.avals[it] for it in part.inputs)
        return compiler.lower(run_part, avals, range(part.n_reused))


def _cut_branches(cond: Op, graphs: Sequence[Graph], reused: Mapping[int, int]) -> list[Partition]:
    """A `cond` is decided on the host, so that its branches can be cut too."""
    counts, places = collections.Counter(cond.inputs), {it: at for at, it in enumerate(cond.outputs)}
    reuse = {
        at: places[reused[it]] for at, it in enumerate(cond.inputs[1:]) if it in reused and counts[it] == 1
    }
    return [Partition(graph, reuse) for graph in graphs]


def _run_branch(branches: Sequence[Program], index: Any, *operands: Any) -> list[jax.Array]:
    return branches[int(index)](*operands)


def _views(graph: Graph, arrays: Container[int]) -> dict[int, Op]:
    """By their results, the operations that each part repeats for itself. `arrays` must be written."""
    n_uses = collections.Counter(it for op in graph.ops for it in op.inputs)
    views: dict[int, Op] = {}
    computed: set[int] = set()
    for op in graph.ops:
        # A result is handed on in the shape in which it is used. XLA would compute it once for each shape.
        is_only_use = (
            op.eqn.primitive.name == "reshape" and op.inputs[0] in computed and n_uses[op.inputs[0]] == 1
        )
        if op.is_view and not is_only_use and op.outputs[0] not in arrays:
            views[op.outputs[0]] = op
        else:
            computed.update(op.outputs)
    return views


def _needed_for(
    results: Iterable[int], ops: Sequence[Op], views: Mapping[int, Op]
) -> tuple[list[Op], list[int]]:
    """Those of `ops` that `results` depend on, with the views that they read, and the values from outside."""
    needed, kept = set(results), []

    def keep(op: Op) -> None:
        kept.append(op)
        for value in op.inputs:
            if value in views:
                keep(views[value])
            else:
                needed.add(value)

    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            keep(op)
    kept = list({op.outputs[0]: op for op in reversed(kept)}.values())
    made = {it for op in kept for it in op.outputs}
    return kept, _unique(it for op in kept for it in op.inputs if it not in made)


def _unique(values: Iterable[int]) -> list[int]:
    return list(dict.fromkeys(values))
