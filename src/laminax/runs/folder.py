"""The folder of a run: its lock, its log and its small files."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from laminax import atomic
from laminax.arguments import PathLike
from laminax.checkpoints.failures import reading, writing
from laminax.errors import CheckpointError

Line = dict[str, Any]


class RunFolder:
    """Constructing one creates nothing."""

    CONFIG, RECORD, METRICS, LOCK = "config.gin", "run.json", "metrics.jsonl", ".lock"

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        if self.path.exists() and not self.path.is_dir():
            raise CheckpointError(f"{path} is a file, so it cannot be a run's folder.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes out. If the block fails before any checkpoint, it leaves no half-made run."""
        was_there = self.path.exists()
        # One object for each path in a process, which makes the lock re-entrant.
        lock = filelock.FileLock(self.path.resolve() / self.LOCK, timeout=0, is_singleton=True)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            before = set(self.path.iterdir())
            try:
                lock.acquire()
            except filelock.Timeout:
                raise CheckpointError(
                    f"Another process is training in {self.path}. Wait for it, or choose another folder."
                ) from None
        try:
            yield
        except BaseException:
            if not any(self.path.glob("checkpoints/step_*")):
                self._remove_what_is_new(before, was_there)
            raise
        finally:
            lock.release()

    def _remove_what_is_new(self, before: set[Path], was_there: bool) -> None:
        with contextlib.suppress(OSError):
            for name in (self.CONFIG, self.RECORD, self.METRICS, self.LOCK, "tokenizer.json"):
                if self.path / name not in before:
                    (self.path / name).unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                (self.path / "checkpoints").rmdir()
            if not was_there:
                self.path.rmdir()

    def config_until(self, step: int) -> str:
        """The name that keeps the bindings used up to a step, once a resume has changed them."""
        return f"config_until_{step}.gin"

    def config_at(self, step: float) -> str:
        """The name of the file with the bindings that made a step."""
        ends = (
            re.fullmatch(r"config_until_(\d+)\.gin", path.name) for path in self.path.glob("config_until_*")
        )
        later = [int(found[1]) for found in ends if found and int(found[1]) >= step]
        return self.config_until(min(later)) if later else self.CONFIG

    def read_text(self, name: str) -> str | None:
        with reading(self.path / name):
            path = self.path / name
            return path.read_text(encoding="utf-8", errors="replace") if path.exists() else None

    def write_text(self, name: str, text: str) -> None:
        """Replaces a file whole, or not at all."""
        with writing(self.path / name):
            atomic.write_bytes(self.path / name, text.encode())

    def log(self, step: int, split: str, values: Mapping[str, float]) -> None:
        """Appends a line. JSON has no NaN or infinity, so those are written as null."""
        line = {"step": step, "split": split} | {
            name: value if math.isfinite(value) else None for name, value in values.items()
        }
        with (
            writing(self.path / self.METRICS),
            (self.path / self.METRICS).open("a", encoding="utf-8") as file,
        ):
            file.write(json.dumps(line) + "\n")

    def sync_log(self) -> None:
        """Puts the lines on the disk, so that none is lost that a checkpoint counts on."""
        with writing(self.path / self.METRICS), (self.path / self.METRICS).open("a") as file:
            os.fsync(file.fileno())

    def lines(self, up_to: float = math.inf) -> list[Line]:
        """The whole lines of the log; a kill may have cut the last one short."""
        lines = []
        for text in (self.read_text(self.METRICS) or "").splitlines():
            with contextlib.suppress(ValueError, TypeError, KeyError):
                line = json.loads(text)
                if isinstance(line["split"], str) and line["step"] <= up_to:
                    lines.append(line)
        return lines

    def rewind_log(self, step: int) -> None:
        """Drops the lines after `step`, which the run is about to write again."""
        kept = "".join(json.dumps(line) + "\n" for line in self.lines(up_to=step))
        if kept != (self.read_text(self.METRICS) or ""):
            self.write_text(self.METRICS, kept)


def absolute(path: PathLike) -> str:
    """A path as a run records it, so that the run can be resumed and evaluated from any folder."""
    return os.path.abspath(os.path.expanduser(path))
