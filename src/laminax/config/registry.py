"""Making functions and classes configurable, while their exceptions stay as they were raised."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import gin

Target = TypeVar("Target", bound=Callable[..., Any])

# Trax's gin names for these rooms leave out the file: `trax.layers.Dense`.
_FLAT_ROOMS = ("laminax.layers", "laminax.models", "laminax.optimizers", "laminax.data", "laminax.rl")


def configurable(target: Target) -> Target:
    """Lets gin bind the arguments of a function or class, and refer to it as `@name`.

    >>> @configurable
    ... def greeting(word="hello"):
    ...     return word
    >>> greeting()
    'hello'
    """
    module = next((room for room in _FLAT_ROOMS if target.__module__.startswith(room)), target.__module__)
    with gin.config.interactive_mode():  # A notebook cell that runs twice defines its names twice.
        registered: Any = gin.configurable(module=module)(target)
    if isinstance(registered, type):
        registered.__init__ = _keeping_errors(registered.__init__)  # type: ignore[misc]
        return cast(Target, registered)
    return cast(Target, _keeping_errors(registered))


def _keeping_errors(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            original = original_error(error)
            if original is error:
                raise
        raise original

    return call


def original_error(error: BaseException) -> BaseException:
    """The exception under the proxies that gin adds, one for each enclosing configurable."""
    while getattr(type(error).__str__, "__module__", "") == "gin.utils" and error.__context__ is not None:
        error = error.__context__
    return error


def selector_of(value: Any) -> str | None:
    """The full gin name of a configurable function or class; None for anything else."""
    if not inspect.isfunction(value) and not inspect.isclass(value):
        return None
    found = gin.config._inverse_lookup(value, allow_decorators=True)
    return found.selector if found else None
