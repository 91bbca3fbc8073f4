"""What a call decides for everything under it: the mode, the precision and which layers are watched."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

from laminax.errors import ConfigError

MODES = ("train", "eval", "predict")
PRECISIONS = ("float32", "bfloat16")


class Policy(NamedTuple):
    mode: str | None = None  # None leaves each layer in the mode that it was built with.
    precision: str = "float32"
    watched: frozenset[int] = frozenset()  # The `id` of each layer whose output `capture` wants.


# Not a ContextVar: jit, checkpoint and cond would replay a trace made under another policy.
_policy = jax.make_user_context(default_value=Policy())


def current() -> Policy:
    return _policy.value


def check(mode: str | None = None, precision: str | None = None) -> None:
    for setting, value, choices in (("mode", mode, MODES), ("precision", precision, PRECISIONS)):
        if value is not None and value not in choices:
            raise ConfigError(f'{setting} is one of {", ".join(choices)}; got "{value}".')


def using(
    mode: str | None = None, precision: str | None = None, watched: frozenset[int] = frozenset()
) -> AbstractContextManager[None]:
    """Overrides the mode and the precision, where they are given, and watches more layers."""
    check(mode, precision)
    now = current()
    return _policy(Policy(mode or now.mode, precision or now.precision, now.watched | watched))
