"""Measuring a trained run."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from laminax import config
from laminax.arguments import PathLike
from laminax.config import bindings
from laminax.data import Tokenizer, parallel_text_inputs
from laminax.errors import ConfigError, DataError
from laminax.models.pretrained.remembering import recalling
from laminax.pipelines import agents, training, translation
from laminax.pipelines.opening import best_step
from laminax.supervised import runs, trainer_lib
from laminax.supervised.evaluation import Evaluator
from laminax.supervised.run_folder import RunFolder
from laminax.supervised.trainer_lib import KEY

_PARALLEL_TEXT = "laminax.data.parallel_text_inputs"
_FINITE = (_PARALLEL_TEXT, "laminax.data.text_inputs", "laminax.data.idx_inputs")

logger = logging.getLogger("laminax")


def evaluate(
    run: PathLike,
    data: PathLike | Sequence[PathLike] = (),
    *,
    overrides: Sequence[str] = (),
    whole: bool = False,
    n_episodes: int | None = None,
    gif: PathLike | None = None,
) -> dict[str, float]:
    """A run's metrics on its evaluation data or on other files like it, or an agent's mean return.

    The weights are those of its best checkpoint if it ranks them, and otherwise of its newest.

    Args:
        data: Files to read in place of the run's own: one, or a source and a target.
        overrides: Gin bindings on top of the run's.
        whole: Evaluate all of a text, and not its last tenth.
        n_episodes, gif: For an agent: how many episodes to play, and where to save a film of the first.
    """
    data = [data] if isinstance(data, str | os.PathLike) else data
    step = best_step(run)
    if n_episodes is not None or gif or agents.is_agent(run):
        if data or whole:
            raise ConfigError("An agent is evaluated in its environment, so leave out --data and --whole.")
        return agents.evaluate(run, n_episodes, gif, overrides, step)
    model = runs.load(run, step=step, overrides=overrides)
    with recalling(RunFolder(run).path, models=False), runs.configured(run):
        is_finite = bindings.referent(f"{KEY}.inputs") in _FINITE
        if is_finite and (data or whole or not bindings.is_changed(f"{KEY}.eval_steps")):
            config.bind(f"{KEY}.eval_steps", None)
        config.parse(None, overrides)
        training.bind_data("path", data)
        _require_data_files()
        if whole:
            config.bind(training.argument_of_inputs("evaluate_whole", "--whole"), True)
        if bindings.referent(f"{KEY}.inputs") == _PARALLEL_TEXT:
            training.bind_data("eval_path", data)
            # A vocabulary learnt afresh would have other ids.
            inputs: Any = parallel_text_inputs(tokenizer=Tokenizer.from_folder(RunFolder(run).path))
            bleu = {"bleu": translation.bleu(run, bindings.value(f"{_PARALLEL_TEXT}.eval_path"), step=step)}
        else:
            inputs, bleu = training.configured_inputs(), {}
        loss, metrics, n_batches = (
            bindings.value(f"{KEY}.{it}") for it in ("loss_fn", "metrics", "eval_steps")
        )
        if n_batches:
            logger.info("Scoring %s batches. For a whole pass, set train.eval_steps=None.", n_batches)
        loss = trainer_lib.made(loss or trainer_lib.WeightedCategoryCrossEntropy)
        task = trainer_lib.make_eval_task(inputs, loss, metrics, n_batches)
        return (
            Evaluator(model, task, precision=bindings.value("laminax.supervised.training.Loop.precision"))()
            | bleu
        )


def _require_data_files() -> None:
    for path in training.data_paths():
        if not os.path.exists(os.path.expanduser(path)):
            raise DataError(f"{path} does not exist. If the run's data has moved, give it with --data.")
