"""Opening a run that has been trained."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence

from laminax import config
from laminax.arguments import PathLike
from laminax.checkpoints import Checkpoint, CheckpointStore, read_checkpoint
from laminax.config import bindings, parsing, record
from laminax.errors import CheckpointError
from laminax.layers import Layer
from laminax.layers.base import files
from laminax.models.pretrained.remembering import recalling
from laminax.supervised import trainer_lib
from laminax.supervised.run_folder import RunFolder

__all__ = ["load"]


def load(
    run: PathLike,
    model: Layer | None = None,
    *,
    step: int | str | None = None,
    averaged: bool = True,
    overrides: Sequence[str] = (),
) -> Layer:
    """A run's model, in `eval` mode, with the weights of its newest checkpoint.

    Args:
        run: The run's folder. Its `config.gin` rebuilds the model; the bindings in force stay as they are.
        model: The model to load into, in the modes that it has. A run that was built in Python needs one.
        step: Another checkpoint: its step, or "best".
        averaged: Take the weights' moving average, if the run kept one, as its evaluations did.
        overrides: Gin bindings to rebuild the model with.
    """
    checkpoint = read(run, step)
    if model is None:
        with configured(run, checkpoint.step) as text, recalling(RunFolder(run).path, models=True):
            config.parse(bindings=overrides)
            model = _rebuilt(run, text)
    if averaged:
        checkpoint.weights |= files.under("average", checkpoint.state)
    files.load_checkpoint(model, checkpoint, f"Step {checkpoint.step} of {run}")
    return model


def require_checkpoints(run: PathLike) -> CheckpointStore:
    store = CheckpointStore(RunFolder(run).path)
    if not store.steps():
        problem = "has no checkpoints/ with a step in it" if os.path.isdir(run) else "does not exist"
        raise CheckpointError(f"The run folder {run} {problem}.")
    return store


def read(run: PathLike, step: int | str | None = None) -> Checkpoint:
    """A run's newest whole checkpoint, or the one at `step`, which may be "best"."""
    store = require_checkpoints(run)
    if step is None and (newest := store.latest()):
        return newest
    if step == "best" and (step := store.best_step()) is None:
        raise CheckpointError(
            f"{run} does not rank its checkpoints. Set train.checkpoint_lowest or _highest."
        )
    if not isinstance(step, int) or step not in store.steps():
        raise CheckpointError(f"{run} has no checkpoint at step {step}. It has: {store.steps()}.")
    return read_checkpoint(store.folder(step))


@contextlib.contextmanager
def configured(run: PathLike, step: float = math.inf) -> Iterator[str]:
    """Puts in force the bindings that a run had at `step`, and no others, and gives their text."""
    folder = RunFolder(run)
    name = folder.config_at(step)
    if (text := folder.read_text(name)) is None:
        raise _built_in_python(run, "it has no config.gin")
    parsing.register_everything()
    with config.isolated(), bindings.naming_what_is_undefined():
        parsing.parse_file(folder.path / name, skip_unknown=True)
        config.bind(f"{trainer_lib.KEY}.output_dir", str(folder.path))  # For inputs that keep files there.
        yield text


def _rebuilt(run: PathLike, config_text: str) -> Layer:
    beside_the_model = ("laminax.data.", "laminax.optimizers.", "laminax.supervised.")
    unstored = [
        key
        for key in record.unstored(config_text)
        if key == f"{trainer_lib.KEY}.model" or not key.startswith(beside_the_model)
    ]
    if unstored:
        raise _built_in_python(run, f"its config.gin lacks {', '.join(unstored)}")
    agent = bindings.value(f"{trainer_lib.KEY}.agent")
    model = agent(progress=False).model if agent else bindings.value(f"{trainer_lib.KEY}.model")
    return trainer_lib.make_model(model, mode="eval")


def _built_in_python(run: PathLike, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{run} was built in Python, so its model cannot be rebuilt: {reason}. "
        "Use laminax.load(run, model=...)."
    )
