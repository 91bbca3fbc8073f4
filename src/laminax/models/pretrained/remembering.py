"""What was imported, noted among the gin bindings so that a run's `config.gin` can stand in for the source.

The notes are read only within `recalling`. Anywhere else a model that came without its weights would
silently train from random ones.
"""

import contextlib
import zlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from laminax.config import bindings, configurable
from laminax.data.tokenizer import FILE_NAME, Tokenizer
from laminax.models.pretrained.description import Description, as_stored, from_stored
from laminax.models.pretrained.tokenizer import TOKENIZERS

MODELS_KEY, TOKENIZERS_KEY = "laminax.models.imported.models", "laminax.models.imported.tokenizers"
_RECALLED: ContextVar[tuple[Path | None, bool]] = ContextVar("recalled", default=(None, False))


@configurable
def imported(models: dict[str, Any] | None = None, tokenizers: dict[str, Any] | None = None) -> None:
    """Holds the notes, each under the name of its source. It is bound, and never called."""


@contextlib.contextmanager
def recalling(run: Path, *, models: bool) -> Iterator[None]:
    """A tokenizer that was noted comes from the run's folder.

    With `models`, a model that was noted is built with no weights, so the caller must load a checkpoint.
    """
    token = _RECALLED.set((run, models))
    try:
        yield
    finally:
        _RECALLED.reset(token)


def note_model(name: str, description: Description) -> None:
    _note(MODELS_KEY, name, as_stored(description))


def recalled_model(name: str) -> Description | None:
    stored = _RECALLED.get()[1] and bindings.value(MODELS_KEY, {}).get(name)
    return from_stored(stored) if stored else None


def note_tokenizer(name: str, family: str, tokenizer: Tokenizer) -> None:
    _note(TOKENIZERS_KEY, name, {"family": family, "checksum": _checksum(tokenizer)})


def recalled_tokenizer(name: str) -> Tokenizer | None:
    """The run's own tokenizer, if it is the one that came from this source."""
    run, note = _RECALLED.get()[0], bindings.value(TOKENIZERS_KEY, {}).get(name)
    if not (run and note and (run / FILE_NAME).exists()):
        return None
    is_same = _checksum(Tokenizer.from_folder(run)) == note["checksum"]
    return TOKENIZERS[note["family"]].from_folder(run) if is_same else None


def _note(key: str, name: str, note: dict[str, Any]) -> None:
    with contextlib.suppress(RuntimeError):  # `gin.finalize` has locked the bindings.
        bindings.bind(key, bindings.value(key, {}) | {name: note})


def _checksum(tokenizer: Tokenizer) -> int:
    return zlib.crc32(tokenizer.definition.encode())
