"""What decoding must know about a model, read off its layers."""

import dataclasses
import functools
import sys
from typing import Any, Self

from laminax.errors import ConfigError
from laminax.layers import Bidirectional, Cache, Embedding, Layer, PureLayer, ShiftRight
from laminax.layers.base import tree

UNLIMITED = sys.maxsize
_OVER_AXES = (".arithmetic", ".convolution", ".locally_connected", ".pooling")  # Modules of layers.


@dataclasses.dataclass(frozen=True)
class Traits:
    has_source: bool  # It takes (source, target), not tokens alone.
    shifts: bool  # It has a `ShiftRight`, so its first input is the start id.
    start_id: int  # What that layer puts in front.
    n_positions: int
    n_source_positions: int
    input_vocab_size: int  # Of the prompt or the source.
    target_vocab_size: int
    ignores_source_padding: bool
    needs_full_passes: bool
    needs_check: bool  # A layer may mix positions with no cache, or keep one as it reads the source.

    @classmethod
    def of(cls, model: Layer) -> Self:
        if not isinstance(model, Layer):
            raise ConfigError(f"Decoding needs a model, got {type(model).__name__}.")
        if model.n_in not in (1, 2):
            raise ConfigError(
                f"Decoding needs a model that takes tokens, or a source and tokens; this one takes "
                f"{model.n_in} values."
            )
        layers = _under(model)
        encoder = [inner for layer in layers if isinstance(layer, Cache) for inner in _under(layer)]
        shifts = [layer for layer in layers if isinstance(layer, ShiftRight)]
        vocab_sizes = [layer.vocab_size for layer in layers if isinstance(layer, Embedding)] or [2**31]
        may_mix = any(map(_may_mix_positions, layers))
        shifts_oddly = [layer.n_positions for layer in shifts] not in ([], [1])
        return cls(
            has_source=model.n_in == 2,
            shifts=bool(shifts),
            start_id=getattr(shifts[0], "start_id", 0) if shifts else 0,
            n_positions=_n_positions([layer for layer in layers if layer not in encoder]),
            n_source_positions=_n_positions(encoder or layers),
            input_vocab_size=vocab_sizes[0],
            target_vocab_size=vocab_sizes[-1 if model.n_in == 2 else 0],
            ignores_source_padding=not may_mix and any(layer.name == "PaddingMask(0)" for layer in layers),
            needs_full_passes=any(getattr(layer, "decodes_by_full_passes", False) for layer in layers),
            needs_check=may_mix or shifts_oddly or (model.n_in == 2 and not encoder),
        )


def _under(root: Layer) -> list[Layer]:
    return [node.layer for node in tree.walk(root)]


def _n_positions(layers: list[Layer]) -> int:
    return min((getattr(layer, "max_len", None) or UNLIMITED for layer in layers), default=UNLIMITED)


def _may_mix_positions(layer: Layer) -> bool:
    """Whether its output at a position may depend on others, with no cache or mask to account for it."""
    if isinstance(layer, Bidirectional):
        return True
    modules = _modules_of(layer._forward_fn if type(layer) is PureLayer else type(layer))
    # An operator works on each element alone.
    is_ours = all(module.partition(".")[0] in ("laminax", "_operator") for module in modules)
    return not is_ours or (not hasattr(layer, "decode") and any(it.endswith(_OVER_AXES) for it in modules))


def _modules_of(code: Any) -> list[str]:
    if isinstance(code, functools.partial):  # `Fn` wraps its function in one of ours.
        return [module for part in (code.func, *code.args) if callable(part) for module in _modules_of(part)]
    return [getattr(code, "__module__", None) or ""]
