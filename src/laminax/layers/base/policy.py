"""What a call decides for every layer under it: the mode and the precision."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax

from laminax.errors import ConfigError

MODES = ("train", "eval", "predict")
PRECISIONS = ("float32", "bfloat16")


class Policy(NamedTuple):
    mode: str | None = None  # None leaves each layer in the mode that it was built with.
    precision: str = "float32"


# Not a ContextVar: jit, checkpoint and cond would replay a trace made under another policy.
_policy = jax.make_user_context(default_value=Policy())


def current() -> Policy:
    return _policy.value


def check(mode: str | None = None, precision: str | None = None) -> None:
    for setting, value, choices in (("mode", mode, MODES), ("precision", precision, PRECISIONS)):
        if value is not None and value not in choices:
            raise ConfigError(f'{setting} is one of {", ".join(choices)}; got "{value}".')


@contextlib.contextmanager
def using(mode: str | None = None, precision: str | None = None) -> Iterator[None]:
    """Overrides whichever of the two is given."""
    check(mode, precision)
    with _policy(Policy(mode or current().mode, precision or current().precision)):
        yield
