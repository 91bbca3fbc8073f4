"""Tells a file that is damaged from one that merely cannot be reached at the moment."""

from collections.abc import Iterator
from contextlib import contextmanager

from laminax.arguments import PathLike
from laminax.errors import CheckpointError, LaminaxError


class DamagedCheckpointError(CheckpointError):
    """Stored bytes that are not what was written. Trying again will not help."""


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Blames the system for its own failures, and the file for any other: parsers raise all kinds."""
    try:
        yield
    except LaminaxError:
        raise
    except MemoryError as error:
        raise CheckpointError(f"Cannot read {path}: out of memory.") from error
    except Exception as error:
        # gzip reports bad bytes as an OSError with no number; safetensors puts the number in the text.
        if isinstance(error, OSError) and (error.errno or "os error" in str(error)):
            raise CheckpointError(f"Cannot read {path}: {_reason(error)}.") from error
        raise DamagedCheckpointError(f"{path} is damaged: {_reason(error)}.") from error


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turns any failure into a CheckpointError that names what was being written."""
    try:
        yield
    except LaminaxError:
        raise
    except Exception as error:
        raise CheckpointError(f"Cannot write {path}: {_reason(error)}.") from error


def missing_shards(index: PathLike, names: list[str]) -> CheckpointError:
    """The error for an index whose weights lie in files that are not there."""
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return CheckpointError(
        f"{index} needs shards that are missing: {listed}. Download or copy them into the same folder."
    )


def _reason(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"it lacks {error}"[:300]
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__)[:300].rstrip(".")
