"""Opening a run that has been trained."""

import contextlib
import os
from collections.abc import Iterator

from laminax import config
from laminax.checkpoints import Checkpoint, CheckpointStore, read_checkpoint
from laminax.config import bindings, parsing, record
from laminax.errors import CheckpointError
from laminax.layers import Layer
from laminax.layers.base import files, tree
from laminax.supervised import trainer_lib
from laminax.supervised.run_folder import RunFolder

__all__ = ["load"]

PathLike = str | os.PathLike[str]


def load(
    run: PathLike, model: Layer | None = None, *, step: int | str | None = None, averaged: bool = True
) -> Layer:
    """A run's model, in `eval` mode, with the weights of its newest checkpoint.

    Args:
        run: The run's folder. Its `config.gin` rebuilds the model; the bindings in force stay as they are.
        model: The model to load into, in the modes that it has. A run that was built in Python needs one.
        step: Another checkpoint: its step, or "best".
        averaged: Take the weights' moving average, if the run kept one, as its evaluations did.
    """
    checkpoint = read(run, step)
    if model is None:
        with configured(run):
            model = _rebuilt(run)
    if averaged:
        checkpoint.weights |= files.under("average", checkpoint.state)
    files.load_checkpoint(model, checkpoint, f"Step {checkpoint.step} of {run}")
    return model


def read(run: PathLike, step: int | str | None = None) -> Checkpoint:
    """A run's newest whole checkpoint, or the one at `step`, which may be "best"."""
    store = CheckpointStore(RunFolder(run).path)
    if not store.steps():
        problem = "has no checkpoint" if os.path.isdir(run) else "does not exist"
        raise CheckpointError(f"The run folder {run} {problem}.")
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
def configured(run: PathLike) -> Iterator[None]:
    """Puts a run's bindings, and no others, in force for the block."""
    folder = RunFolder(run)
    if folder.read_text(folder.CONFIG) is None:
        raise _built_in_python(run, "it has no config.gin")
    parsing.register_everything()
    with config.isolated():
        parsing.parse_file(folder.path / folder.CONFIG, skip_unknown=True)
        config.bind(f"{trainer_lib.KEY}.output_dir", str(folder.path))  # For inputs that keep files there.
        yield


def _rebuilt(run: PathLike) -> Layer:
    beside_the_model = ("laminax.data.", "laminax.optimizers.", "laminax.supervised.")
    unstored = [
        key
        for key in record.unstored(RunFolder(run).read_text(RunFolder.CONFIG) or "")
        if key == f"{trainer_lib.KEY}.model" or not key.startswith(beside_the_model)
    ]
    if unstored:
        raise _built_in_python(run, f"its config.gin lacks {', '.join(unstored)}")
    if agent := bindings.value(f"{trainer_lib.KEY}.agent"):
        model = agent(progress=False).model
    else:
        model = trainer_lib.make_model(bindings.value(f"{trainer_lib.KEY}.model"), mode="eval")
    for layer, _ in tree.walk(model):
        if layer.mode == "train":  # A model that takes no mode was built for training.
            layer.mode = "eval"
    return model


def _built_in_python(run: PathLike, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{run} was built in Python, so its model cannot be rebuilt: {reason}. "
        "Use laminax.load(run, model=...)."
    )
