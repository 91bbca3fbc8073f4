"""Random trees of combinators against a stack machine in plain Python.

A program is a nested tuple. `build` makes the layer and `run` interprets it, on lists of integers.
"""

import random

import numpy as np
import pytest

from laminax import layers as tl
from laminax import shapes

# For each: the layer, how many values it takes, and what it pushes.
PRIMITIVES = {
    "add": (tl.Add, 2, lambda a, b: [a + b]),
    "subtract": (tl.SubtractTop, 2, lambda a, b: [b - a]),
    "negate": (tl.Negate, 1, lambda a: [-a]),
    "dup": (tl.Dup, 1, lambda a: [a, a]),
    "drop": (tl.Drop, 1, lambda a: []),
    "swap": (tl.Swap, 2, lambda a, b: [b, a]),
    "rotate": (lambda: tl.Select([2, 0, 1]), 3, lambda a, b, c: [c, a, b]),
    "seven": (lambda: tl.Fn("Seven", lambda: np.int32(7)), 0, lambda: [7]),
    "pass": (lambda: [], 1, lambda a: [a]),
}


def draw(generator, depth):
    if depth == 0 or generator.random() < 0.2:
        return (generator.choice([name for name in PRIMITIVES if name != "pass"]),)
    kind = generator.choice(["serial", "parallel", "branch", "residual"])
    children = [draw(generator, depth - 1) for _ in range(generator.randint(1, 3))]
    if kind in ("parallel", "branch") and generator.random() < 0.3:
        children.insert(generator.randrange(len(children)), ("pass",))
    if kind == "residual":
        children.append(("negate",))  # Its body must give something to add.
    return (kind, *children)


def build(program):
    kind, *children = program
    if kind in PRIMITIVES:
        return PRIMITIVES[kind][0]()
    return getattr(tl, kind.title())(*map(build, children))


def needs(program):
    """The smallest stack on which the program runs."""
    for depth in range(1000):
        try:
            run(program, [0] * depth)
        except IndexError:
            continue
        return depth
    raise AssertionError("the program needs too many values")


def run(program, stack):
    kind, *children = program
    if kind in PRIMITIVES:
        _, n_in, push = PRIMITIVES[kind]
        return push(*(stack[index] for index in range(n_in))) + stack[n_in:]
    if kind == "serial":
        for child in children:
            stack = run(child, stack)
        return stack
    if kind == "residual":
        return run(("add",), run(("branch", ("pass",), ("serial", *children)), stack))
    outputs, start, end = [], 0, 0
    for child in children:
        n_in = NEEDS.get(child) or NEEDS.setdefault(child, needs(child))
        outputs += run(child, [stack[start + index] for index in range(n_in)])
        end = max(end, start + n_in)
        start = end if kind == "parallel" else 0
    return outputs + stack[end:]


NEEDS = {}


@pytest.mark.parametrize("seed", range(8))
def test_random_trees_agree_with_the_machine_and_with_their_signatures(seed):
    generator = random.Random(seed)
    for _ in range(15):
        program = ("serial", draw(generator, depth=3))
        layer, values = build(program), [generator.randint(-9, 9) for _ in range(needs(program))]
        expected = run(program, values)
        assert (layer.n_in, layer.n_out) == (len(values), len(expected)), program

        inputs = tuple(np.int32(value) for value in values)
        outputs = layer(inputs)
        assert [int(it) for it in (outputs if isinstance(outputs, tuple) else [outputs])] == expected, program
        assert layer.output_signature(shapes.signature(inputs)) == shapes.signature(outputs), program
