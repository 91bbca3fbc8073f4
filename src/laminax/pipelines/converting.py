"""Turning a checkpoint of Trax's into a run folder."""

from collections.abc import Sequence

import jax

from laminax import config
from laminax.arguments import PathLike
from laminax.checkpoints import Checkpoint, CheckpointStore, atomic
from laminax.checkpoints.failures import writing
from laminax.checkpoints.locate import read_any
from laminax.checkpoints.trax_files import TraxCheckpoint
from laminax.config import bindings, record
from laminax.errors import CheckpointError, ConfigError
from laminax.layers import Layer
from laminax.layers.base import files
from laminax.supervised import trainer_lib
from laminax.supervised.run_folder import RunFolder


def convert(
    checkpoint: PathLike,
    output_dir: PathLike,
    config_name: PathLike | None = None,
    *,
    overrides: Sequence[str] = (),
) -> Layer:
    """Writes a new run folder, whole or not at all, with the weights and state of a Trax checkpoint.

    Trax's files do not say which model they belong to, so `train.model` must be bound, in a gin file or in
    `overrides`. The run is at step 0 and has no optimizer slots. Returns the model.
    """
    folder = RunFolder(output_dir).path.resolve()
    if folder.is_dir() and any(folder.iterdir()):
        raise CheckpointError(f"{output_dir} is not empty. Choose a new folder for the converted run.")
    saved = read_any(checkpoint)
    if not isinstance(saved, TraxCheckpoint):
        raise CheckpointError(f"{checkpoint} is already in laminax's format.")

    with config.isolated():
        config.parse(config_name, overrides)
        if (constructor := bindings.value(f"{trainer_lib.KEY}.model")) is None:
            raise ConfigError(
                f"{checkpoint} does not say which model it belongs to. Give a gin file with --config, or "
                "bindings such as --set train.model=@TransformerLM --set TransformerLM.vocab_size=256."
            )
        model = trainer_lib.make_model(constructor, mode="eval")
        files.load_checkpoint(model, saved, str(checkpoint))
        config_text = record.text()

    with writing(folder), atomic.scratch_folder(folder) as scratch:
        RunFolder(scratch).write_text(RunFolder.CONFIG, config_text)
        store = CheckpointStore(scratch)
        store.save(_at_step_zero(model))
        store.wait()
        scratch.replace(folder)  # Fails, as it should, if the folder is no longer empty.
        atomic.sync_folder(folder.parent)
    return model


def _at_step_zero(model: Layer) -> Checkpoint:
    weights, state = jax.device_get((model.named_weights(), model.named_state()))
    no_progress: dict[str, object] = {"tasks": [], "eval_data": [], "callbacks": {}}
    extras = {"input_signature": files.stored_signature(model._input_signature)} | no_progress
    return Checkpoint(0, weights, {f"model/{path}": array for path, array in state.items()}, extras)
