"""Every name that laminax keeps from Trax is at its path, with its arguments in order and its defaults."""

import ast
import functools
import inspect
import operator
from pathlib import Path

import numpy as np
import pytest

import laminax

Parameter = inspect.Parameter
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
ON_PURPOSE = {
    # Plain descent has no use for further settings, and gin would accept any misspelt binding for them.
    "optimizers.SGD": ["lacks **init_opt_params"],
}


def read_sheet():
    paths = []
    for line in Path(__file__).with_name("sheet.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            paths = line.strip("[]").split()
        elif line and not line.startswith("#"):
            name, bracket, arguments = line.partition("(")
            for path in paths:
                yield pytest.param(f"{path}.{name}", bracket + arguments, id=f"{path}.{name}")


def default_matches(written, actual):
    if isinstance(written, ast.Name):
        if written.id in ("float32", "int32"):
            return np.dtype(actual) == written.id
        # None may stand for a layer that the function builds itself.
        return actual is None or written.id in (getattr(actual, "__name__", ""), getattr(actual, "name", ""))
    expected = ast.literal_eval(written)
    return expected is ... or actual == expected


def differences(arguments, target):
    """How `target`'s signature falls short of the arguments written on the sheet."""
    written = ast.parse(f"def f{arguments}: pass").body[0].args
    # Gin can hide a class's signature, but not that of its `__init__`.
    function = functools.partial(target.__init__, None) if inspect.isclass(target) else target
    actual = inspect.signature(function).parameters
    kinds = {parameter.kind for parameter in actual.values()}
    expected_order = [argument.arg for argument in written.args]
    order = [name for name, parameter in actual.items() if parameter.kind in POSITIONAL]
    if order[: len(expected_order)] != expected_order:
        yield f"takes {order}, which does not start with {expected_order}"
    if written.vararg and Parameter.VAR_POSITIONAL not in kinds:
        yield f"lacks *{written.vararg.arg}"
    if written.kwarg and Parameter.VAR_KEYWORD not in kinds:
        yield f"lacks **{written.kwarg.arg}"

    defaults = [None] * (len(written.args) - len(written.defaults)) + written.defaults + written.kw_defaults
    names = [argument.arg for argument in written.args + written.kwonlyargs]
    for name, default in zip(names, defaults, strict=True):
        if name not in actual:
            yield f"lacks {name}"
        elif default is not None and not default_matches(default, actual[name].default):
            yield f"has {actual[name]}, not {name}={ast.unparse(default)}"
    for name, parameter in actual.items():
        is_variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        if name not in names and not is_variadic and parameter.default is Parameter.empty:
            yield f"adds {name} without a default"


@pytest.mark.parametrize(("path", "arguments"), list(read_sheet()))
def test_a_name_keeps_its_path_arguments_and_defaults(path, arguments):
    target = operator.attrgetter(path)(laminax)
    if arguments:
        assert list(differences(arguments, target)) == ON_PURPOSE.get(path, [])


@pytest.mark.parametrize(
    "target",
    [
        lambda b, a, *, c=1: None,
        lambda a, b=3, *, c=1: None,
        lambda a, b=2: None,
        lambda a, b=2, *, c=1, d: None,
    ],
    ids=["order", "default", "missing", "required"],
)
def test_a_changed_signature_is_noticed(target):
    assert list(differences("(a, b=2, *, c=1)", target))
