"""Reading a run: its record, its checkpoints, its tokenizer and its bindings."""

import contextlib
import functools
import logging
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

from laminax import config
from laminax.arguments import PathLike
from laminax.checkpoints import Checkpoint, CheckpointStore, read_checkpoint
from laminax.checkpoints.failures import reading
from laminax.config import bindings, parsing
from laminax.data.tokenizer import FILE_NAME, Tokenizer
from laminax.errors import CheckpointError
from laminax.layers.base.frames import setting
from laminax.models.pretrained import source_record
from laminax.models.pretrained.family import get_family
from laminax.runs.folder import RunFolder
from laminax.runs.record import RunRecord


class Run:
    """A run's folder, under the name that the user gave it."""

    def __init__(self, path: PathLike) -> None:
        self.name, self.folder = os.fspath(path), RunFolder(path)
        self.path, self.store = self.folder.path, CheckpointStore(self.folder.path)

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """A run that has a checkpoint."""
        if not (run := cls(path)).store.steps():
            problem = "has no checkpoints/ with a step in it" if run.path.is_dir() else "does not exist"
            raise CheckpointError(f"The run folder {path} {problem}.")
        return run

    @classmethod
    def is_at(cls, path: PathLike) -> bool:
        """Whether a name means a run, and not a pretrained model."""
        if not os.path.isdir(os.path.expanduser(path)):
            return False
        run = cls(path)
        return (run.path / RunFolder.CONFIG).exists() or bool(run.store.steps())

    @functools.cached_property
    def record(self) -> RunRecord:
        """Empty for a run that a `Loop` wrote by itself."""
        if (text := self.folder.read_text(RunFolder.RECORD)) is not None:
            with reading(self.path / RunFolder.RECORD):
                return RunRecord.from_json(text)
        if (text := self.folder.read_text(RunFolder.CONFIG)) is None:
            return RunRecord()
        with self.configured(), reading(self.path / RunFolder.CONFIG):
            return RunRecord.from_format_1(text)

    def best_step(self) -> int | None:
        """The best step, which is logged, if the run ranks its checkpoints; or else None, for the newest."""
        if (step := self.store.best_step()) is not None:
            logging.getLogger("laminax").info("Using step %d of %s, which evaluated best.", step, self.name)
        return step

    def read(self, step: int | str | None = None) -> Checkpoint:
        """The newest whole checkpoint, or the one at `step`, which may be "best"."""
        if step is None and (newest := self.store.latest()):
            return newest
        if step == "best" and (step := self.store.best_step()) is None:
            raise CheckpointError(
                f"{self.name} does not rank its checkpoints. Set train.checkpoint_lowest or _highest."
            )
        if not isinstance(step, int) or step not in self.store.steps():
            raise CheckpointError(
                f"{self.name} has no checkpoint at step {step}. It has: {self.store.steps()}."
            )
        return read_checkpoint(self.store.folder(step))

    def tokenizer(self, family: str | None = None) -> Any:
        """The run's own, if it has one, as the class that a pretrained family uses."""
        kind = get_family(family).tokenizer.tokenizer_class if family else Tokenizer
        return kind.from_folder(self.path) if family or (self.path / FILE_NAME).exists() else None

    @contextlib.contextmanager
    def configured(self, step: float = math.inf, overrides: Sequence[str] = ()) -> Iterator[None]:
        """Puts in force the bindings that the run had at `step`, then the `overrides`, and no others."""
        if not (path := self.path / self.folder.config_at(step)).exists():
            raise self.built_in_python("it has no config.gin")
        parsing.register_everything()
        with config.isolated(), bindings.naming_what_is_undefined():
            parsing.parse_file(path, skip_unknown=True)
            if overrides:
                config.parse(bindings=overrides)
            yield

    def recalling_imports(self, *, models: bool) -> contextlib.AbstractContextManager[Any]:
        """Takes imported tokenizers from the folder. With `models`, builds imported ones with no weights."""
        noted, own = self.record.imported_tokenizers, self.record.imported_tokenizers and self.tokenizer()
        tokenizers = {
            name: (it.family, self.tokenizer(it.family))
            for name, it in noted.items()
            if own and checksum(own) == it.checksum
        }
        imports = source_record.Imports(self.record.imported_models if models else {}, tokenizers)
        return setting(source_record.active, imports)

    def built_in_python(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} was built in Python, so its model cannot be rebuilt: {reason}. "
            "Use laminax.load(run, model=...)."
        )


def checksum(tokenizer: Tokenizer) -> int:
    return zlib.crc32(tokenizer.definition.encode())
