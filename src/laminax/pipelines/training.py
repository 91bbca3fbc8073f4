"""Training and checking from a gin config."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from laminax import config, shapes
from laminax.arguments import PathLike, require_counts
from laminax.checkpoints import CheckpointStore
from laminax.config import bindings, parsing
from laminax.errors import ConfigError
from laminax.layers.base import files
from laminax.layers.base.summary import Summary
from laminax.models.pretrained import remembering
from laminax.pipelines import paths
from laminax.supervised import hosts, runs, trainer_lib
from laminax.supervised.feeds import Feed
from laminax.supervised.objective import Objective
from laminax.supervised.run_folder import RunFolder
from laminax.supervised.trainer_lib import KEY


def configure(
    config_name: PathLike | None,
    data: Sequence[PathLike] = (),
    overrides: Sequence[str] = (),
    imports: Sequence[PathLike] = (),
) -> None:
    """Imports users' files, reads a config and further bindings, and points its inputs at `data`."""
    parsing.register_everything()
    for name in imports:
        config.import_file(name)
    config.parse(config_name, overrides)
    bind_data("path", data)


def bind_data(argument: str, data: Sequence[PathLike]) -> None:
    if data:
        names = [paths.absolute(path) for path in data]
        config.bind(argument_of_inputs(argument, "--data"), names[0] if len(names) == 1 else names)


def data_paths() -> list[PathLike]:
    """The files that `--data` has bound, or would replace."""
    inputs = bindings.referent(f"{KEY}.inputs") or ""
    bound = bindings.written(f"{inputs}.path") if inputs.startswith("laminax.data.") else None
    listed = bound if isinstance(bound, list | tuple) else [bound]
    return [path for path in listed if isinstance(path, str | os.PathLike)]


def argument_of_inputs(argument: str, flag: str) -> str:
    inputs = bindings.referent(f"{KEY}.inputs")
    if inputs is None or argument not in parsing.arguments_of(inputs.rpartition("/")[2]):
        found = (
            "this config has none" if inputs is None else f"{inputs.rpartition('.')[2]} has no such argument"
        )
        raise ConfigError(f'{flag} sets the "{argument}" of train.inputs, but {found}.')
    return f"{inputs}.{argument}"


def train(
    output_dir: PathLike,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> Any:
    """Trains as configured; with a `coordinator`, as one process of several."""
    if coordinator is not None and num_processes is not None and process_id is not None:
        hosts.join(coordinator, num_processes, process_id)
    elif (coordinator, num_processes, process_id) != (None, None, None):
        raise ConfigError("--coordinator, --num-processes and --process-id go together.")
    _require_data_again(RunFolder(output_dir))
    with _resuming(RunFolder(output_dir)):
        return trainer_lib.train(output_dir)


def _require_data_again(run: RunFolder) -> None:
    """With `--data` forgotten, a run would go on with the built-in text."""
    inputs = bindings.referent(f"{KEY}.inputs")
    if inputs != "laminax.data.text_inputs" or bindings.is_bound(f"{inputs}.path"):
        return
    if run.read_text(run.CONFIG) and CheckpointStore(run.path).steps():
        with runs.configured(run.path):
            if earlier := data_paths():
                raise ConfigError(f"{run.path} was trained on {earlier[0]}. Give --data again to resume it.")


@contextlib.contextmanager
def _resuming(run: RunFolder) -> Iterator[None]:
    """Lets a run that has a checkpoint go on without the pretrained model that it began with."""
    text = run.read_text(run.CONFIG) or ""
    keys = [key for key in (remembering.MODELS_KEY, remembering.TOKENIZERS_KEY) if key in text]
    if not (keys and CheckpointStore(run.path).steps()):
        yield
        return
    with runs.configured(run.path):
        notes = {key: bindings.value(key) for key in keys}
    for key, noted in notes.items():
        config.bind(key, noted)
    # A user's own model function may come with others, such as a teacher, that no checkpoint would fill.
    is_ours = bindings.referent(f"{KEY}.model") in ("laminax.models.BERT", "laminax.models.GPT2")
    with remembering.recalling(run.path, models=is_ours):
        yield


def check() -> Summary:
    """The configured model's layers, once they and the loss fit its first batch. No weights are allocated."""
    require_counts("train", steps=bindings.value(f"{KEY}.steps", 0), least=0)
    if agent := bindings.value(f"{KEY}.agent"):
        model = agent(progress=False).model
        return model.summary(model._input_signature)
    model = trainer_lib.make_model(bindings.value(f"{KEY}.model"))
    batch = Feed(configured_inputs().train_stream(1), "training").peek()
    summary = model.summary(shapes.signature(files.model_inputs(model, batch)))
    loss = trainer_lib.made(bindings.value(f"{KEY}.loss_fn", trainer_lib.WeightedCategoryCrossEntropy))
    Objective(model, [loss]).rehearse(batch)
    return summary


def configured_inputs() -> Any:
    return trainer_lib.make_inputs(bindings.value(f"{KEY}.inputs", trainer_lib.batcher))
