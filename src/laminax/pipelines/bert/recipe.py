"""The settings that suit a model of any size, as the bindings of an ordinary training run."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from laminax.config import configurable
from laminax.layers import Layer, Totals, WeightedCategoryAccuracy, WeightedCategoryCrossEntropy
from laminax.layers.base import tree
from laminax.layers.metrics.totals import Metric, weighted
from laminax.models.pretrained import Description, Pretrained
from laminax.optimizers import AdamW
from laminax.pipelines.bert.batches import Batches
from laminax.pipelines.bert.entities import EntityFScore
from laminax.pipelines.bert.labelled import Labelled
from laminax.supervised.lr_schedules import warmup_and_linear_decay
from laminax.supervised.trainer_lib import KEY

_ADAMW, _SCHEDULE = "laminax.optimizers.AdamW", "laminax.supervised.lr_schedules.warmup_and_linear_decay"
_REGRESSOR = "head/regressor"
_ACTIVATIONS_AT_ONCE = 4096 * 768 * 12  # 4,096 tokens of BERT-Base, whose gradient takes about 4 GB.


def usual_learning_rate(description: Description) -> float:
    """3e-4 for two layers of width 128, 3.5e-5 for BERT-Base and 1.9e-5 for BERT-Large."""
    return float(f"{3e-4 * min(256 / _size(description), 1) ** 0.6:.2g}")


def usual_epochs(n_batches: int) -> int:
    """Three, or up to twenty on a file so small that three would be under 200 steps."""
    return min(max(3, math.ceil(200 / n_batches)), 20)


def tokens_a_shape(description: Description) -> float:
    """About how many tokens a CPU gets through while it compiles for one more length."""
    return 2e9 / description.settings["d_model"] ** 2


def _size(description: Description) -> int:
    return description.settings["d_model"] * description.settings["n_layers"]


def training_bindings(
    description: Description, batches: Batches, n_steps: int, learning_rate: float, warmup: float
) -> dict[str, Any]:
    n_activations = batches.batch_size * max(batches.lengths) * _size(description)
    return {
        f"{KEY}.steps": n_steps,
        f"{KEY}.loss_fn": WeightedCategoryCrossEntropy,
        f"{KEY}.optimizer": AdamW,
        f"{KEY}.lr_schedule_fn": warmup_and_linear_decay,
        f"{KEY}.eval_steps": None,
        f"{KEY}.eval_frequency": len(batches),
        f"{KEY}.eval_first_step": False,
        f"{KEY}.checkpoint_frequency": min(len(batches), 500),
        f"{_ADAMW}.clip_grad_norm": 1.0,
        f"{_ADAMW}.no_decay": ["bias", "*norm", "head"],
        f"{_SCHEDULE}.n_steps": max(n_steps, 1),
        f"{_SCHEDULE}.n_warmup_steps": int(warmup * n_steps),
        f"{_SCHEDULE}.max_value": learning_rate,
        "laminax.supervised.loop.Loop.n_microbatches": math.ceil(n_activations / _ACTIVATIONS_AT_ONCE),
        "laminax.supervised.loop.Loop.n_checkpoints_to_keep": 2,
    } | _task_bindings(batches.data)


def _task_bindings(data: Labelled) -> dict[str, Any]:
    if data.task == "classification":
        return {
            f"{KEY}.metrics": {"accuracy": WeightedCategoryAccuracy},
            f"{KEY}.checkpoint_highest": "accuracy",
        }
    if data.task == "tagging":
        return {
            f"{KEY}.metrics": {"f1": EntityFScore},
            f"{KEY}.checkpoint_highest": "f1",
            f"{EntityFScore.__module__}.EntityFScore.tags": data.names,
        }
    return {
        f"{KEY}.loss_fn": RelativeSquaredError,
        f"{KEY}.checkpoint_lowest": "loss",
        f"{__name__}.RelativeSquaredError.spread": _spread(data),
        f"{_ADAMW}.lr_multipliers": {_REGRESSOR: _spread(data)},
    }


@configurable
def RelativeSquaredError(spread: float = 1.0) -> Layer:
    """The weighted mean of `((output - target) / spread)²`: 1 for guessing the mean, whatever the unit.

    >>> float(RelativeSquaredError(100.0)((jnp.array([500.0]), jnp.array([300.0]), jnp.ones(1))))
    4.0
    """

    def count(outputs: jax.Array, targets: jax.Array, weights: jax.Array) -> Totals:
        return weighted(jnp.square((outputs - targets) / spread), weights)

    return Metric("RelativeSquaredError", count, 3)


def scale_regressor(model: Pretrained, data: Labelled) -> None:
    """Starts a new head at the labels' mean and spread.

    With its learning rate scaled alike it learns as on standardised labels, yet predicts in the user's unit.
    """
    kernel, bias = (np.asarray(model.named_weights()[f"{_REGRESSOR}/{it}"]) for it in ("kernel", "bias"))
    if abs(bias.item()) < 1e-5:  # A head that has been trained keeps its scale.
        scaled = {"kernel": kernel * _spread(data), "bias": np.full_like(bias, np.mean(data.targets))}
        tree.assign(
            model, "weights", {f"{_REGRESSOR}/{name}": jax.device_put(it) for name, it in scaled.items()}
        )


def _spread(data: Labelled) -> float:
    return float(f"{np.std(data.targets):.3g}") or 1.0
