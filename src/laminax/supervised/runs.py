"""Rebuilding the model of a run, with the weights of one of its checkpoints."""

from collections.abc import Sequence

from laminax import trees
from laminax.arguments import PathLike
from laminax.checkpoints import Checkpoint
from laminax.config import bindings
from laminax.layers import Layer
from laminax.layers.base import loading, tree
from laminax.models import Pretrained
from laminax.runs.record import TRAIN
from laminax.runs.run import Run
from laminax.supervised.trainer_lib import make_model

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
        model: The model to load into, which a run that was built in Python needs. A `Loop` that trains it
            further puts it back in `train` mode.
        step: Another checkpoint: its step, or "best".
        averaged: Take the weights' moving average, if the run kept one, as its evaluations did.
        overrides: Gin bindings to rebuild the model with.
    """
    opened = Run.open(run)
    return load_checkpoint(opened, opened.read(step), model, averaged, overrides)


def load_checkpoint(
    run: Run,
    checkpoint: Checkpoint,
    model: Layer | None = None,
    averaged: bool = True,
    overrides: Sequence[str] = (),
) -> Layer:
    if model is None:
        with run.recalling_imports(models=True), run.configured(checkpoint.step, overrides):
            model = _rebuilt(run)
    if averaged:
        checkpoint.weights |= trees.under("average", checkpoint.state)
    loading.load_checkpoint(model, checkpoint, f"Step {checkpoint.step} of {run.name}")
    tree.set_eval_mode(model)
    return model


def _rebuilt(run: Run) -> Layer:
    if run.record.fine_tuning:
        return Pretrained(run.record.fine_tuning.description)
    beside_the_model = ("laminax.data.", "laminax.optimizers.", "laminax.supervised.")
    missing = [
        key
        for key in run.record.given_in_python
        if key == f"{TRAIN}.model" or not key.startswith(beside_the_model)
    ]
    if missing:
        raise run.built_in_python(f"its config.gin lacks {', '.join(missing)}")
    agent = bindings.value(f"{TRAIN}.agent")
    return make_model(agent(progress=False).model if agent else bindings.value(f"{TRAIN}.model"), mode="eval")
