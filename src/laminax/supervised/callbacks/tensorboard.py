"""Files that TensorBoard shows: curves, and profiles."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from laminax.arguments import require_counts
from laminax.config import configurable
from laminax.errors import ConfigError, import_extra
from laminax.supervised import hosts
from laminax.supervised.callbacks.base import TrainingStepCallback


def _folder(callback: TrainingStepCallback, name: str) -> Path:
    if callback.loop.output_dir is None:
        raise ConfigError(f"{type(callback).__name__} writes to the run's folder, so give an output_dir.")
    return callback.loop.folder.own(name)


@configurable
class TensorBoard(TrainingStepCallback):
    """Writes each log line as scalars, under the run's `tensorboard` folder."""

    def __init__(self, loop: Any = None) -> None:
        super().__init__(loop)
        self._library = import_extra("tensorboardX", "tensorboard", "Logging to TensorBoard")
        self._writer: Any = None

    def on_run_begin(self, last_step: int) -> None:
        folder = _folder(self, "tensorboard")
        if hosts.is_chief():
            self._writer = self._library.SummaryWriter(
                str(folder),
                purge_step=self.loop.step + 1,  # Hides what a killed run logged after its last checkpoint.
                # The library names a file by the second, and writes over any that has the name.
                filename_suffix=f".{time.time_ns()}",
            )

    def on_log(self, step: int, split: str, values: Mapping[str, float]) -> None:
        for name, value in values.items() if self._writer else ():
            self._writer.add_scalar(f"{split}/{name}", value, step)

    def on_run_end(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None


@configurable
class Profile(TrainingStepCallback):
    """Traces a range of steps into the run's `profile` folder, for XProf or Perfetto."""

    uses_model = False

    def __init__(self, loop: Any = None, *, first_step: int = 10, last_step: int = 12) -> None:
        require_counts("Profile", first_step=first_step)
        require_counts("Profile", least=first_step, last_step=last_step)
        super().__init__(loop)
        self._first_step, self._last_step, self._is_tracing = first_step, last_step, False

    def on_run_begin(self, last_step: int) -> None:
        self._folder = _folder(self, "profile")
        for path in self._folder.rglob("*"):  # The profiler writes some levels down.
            self.loop.folder.own(str(path.relative_to(self._folder.parent)))

    def call_at(self, step: int) -> bool:
        return step >= self._first_step and step - self.loop.stride < self._last_step

    def on_step_begin(self, step: int) -> None:
        if not self._is_tracing:
            jax.block_until_ready(self.loop.state)
            jax.profiler.start_trace(str(self._folder))
            self._is_tracing = True

    def on_step_end(self, step: int) -> None:
        if step >= self._last_step:
            jax.block_until_ready(self.loop.state)
            self.on_run_end()

    def on_run_end(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
