"""Training, checking and evaluating from a gin config."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from laminax import config, shapes
from laminax.arguments import PathLike
from laminax.config import bindings, parsing
from laminax.data import Tokenizer, parallel_text_inputs
from laminax.errors import ConfigError
from laminax.layers.base import files
from laminax.layers.base.summary import Summary
from laminax.pipelines import agents, translation
from laminax.supervised import hosts, runs, trainer_lib
from laminax.supervised.feeds import Feed
from laminax.supervised.run_folder import RunFolder
from laminax.supervised.trainer_lib import KEY
from laminax.supervised.training import Evaluator

__all__ = ["check", "configure", "evaluate", "train"]

_PARALLEL_TEXT = "laminax.data.parallel_text_inputs"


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
    _bind_data("path", data)


def _bind_data(argument: str, data: Sequence[PathLike]) -> None:
    if data:
        # Absolute, so that the run can be resumed and evaluated from any folder.
        paths = [str(Path(path).expanduser().absolute()) for path in data]
        config.bind(_argument_of_inputs(argument, "--data"), paths[0] if len(paths) == 1 else paths)


def _argument_of_inputs(argument: str, flag: str) -> str:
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
    return trainer_lib.train(output_dir)


def check() -> Summary:
    """The configured model's layers, on the shapes of its first batch. No weights are allocated."""
    if agent := bindings.value(f"{KEY}.agent"):
        model = agent(progress=False).model
        return model.summary(model._input_signature)
    model = trainer_lib.make_model(bindings.value(f"{KEY}.model"))
    batch = Feed(_inputs().train_stream(1), "training").peek()
    return model.summary(shapes.signature(files.model_inputs(model, batch)))


def evaluate(
    run: PathLike,
    data: Sequence[PathLike] = (),
    overrides: Sequence[str] = (),
    whole: bool = False,
    n_episodes: int | None = None,
    gif: PathLike | None = None,
) -> dict[str, float]:
    """A run's metrics on its evaluation data or on other files like it, or an agent's mean return.

    The weights are those of its best checkpoint if it ranks them, and otherwise of its newest.
    """
    step = runs.require_checkpoints(run).best_step()
    if n_episodes is not None or gif or agents.is_agent(run):
        if data or whole:
            raise ConfigError("An agent is evaluated in its environment, so leave out --data and --whole.")
        return agents.evaluate(run, n_episodes, gif, overrides, step)
    model = runs.load(run, step=step, overrides=overrides)
    with runs.configured(run):
        configure(None, overrides=overrides)
        _bind_data("path", data)
        if whole:
            config.bind(_argument_of_inputs("evaluate_whole", "--whole"), True)
        if bindings.referent(f"{KEY}.inputs") == _PARALLEL_TEXT:
            _bind_data("eval_path", data)
            # A vocabulary learnt afresh would have other ids.
            inputs: Any = parallel_text_inputs(tokenizer=Tokenizer.from_folder(RunFolder(run).path))
            bleu = {"bleu": translation.bleu(run, bindings.value(f"{_PARALLEL_TEXT}.eval_path"), step=step)}
        else:
            inputs, bleu = _inputs(), {}
        loss, metrics, n_batches = (
            bindings.value(f"{KEY}.{it}") for it in ("loss_fn", "metrics", "eval_steps")
        )
        loss = trainer_lib.made(loss or trainer_lib.WeightedCategoryCrossEntropy)
        task = trainer_lib.make_eval_task(inputs, loss, metrics, n_batches)
        return (
            Evaluator(model, task, precision=bindings.value("laminax.supervised.loop.Loop.precision"))()
            | bleu
        )


def _inputs() -> Any:
    return trainer_lib.make_inputs(bindings.value(f"{KEY}.inputs", trainer_lib.batcher))
