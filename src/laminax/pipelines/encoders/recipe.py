"""The settings of fine-tuning that suit a model of any size."""

import math

import jax

from laminax.config import bindings
from laminax.models import Pretrained
from laminax.models.pretrained.packing import can_pack, reads_first_tokens_only
from laminax.pipelines.encoders.batches import Batches, Examples, PackedBatches, PaddedBatches

_LONGEST_PACKED = 256  # Beyond it, attention over whole rows costs more than padding does.
_ACTIVATIONS_AT_ONCE = 4096 * 768 * 12  # 4,096 tokens of BERT-Base, whose gradient takes about 4 GB.


def usual_learning_rate(model: Pretrained, factor: float) -> float:
    """3e-4 for two layers of width 128, and 3.5e-5 for BERT-Base, times the task's factor."""
    return float(f"{factor * 3e-4 * min(256 / _size(model), 1) ** 0.6:.2g}")


def usual_epochs(n_batches: int) -> int:
    """Three, or up to twenty on a file so small that three would be under 200 steps."""
    return min(max(3, math.ceil(200 / n_batches)), 20)


def usual_batches(
    model: Pretrained, training: Examples, evaluation: Examples, batch_size: int, epochs: int
) -> tuple[Batches, Batches]:
    """Packed if that is quicker and the texts are short. Only padded batches can be split into parts."""
    # About as many tokens as a CPU trains on while it compiles for one more shape.
    tokens_a_shape = 5e9 / model.description.settings["d_model"] ** 2 / epochs
    first_tokens_only = reads_first_tokens_only(model)
    padded = PaddedBatches(training, batch_size, tokens_a_shape)
    packed = PackedBatches(training, batch_size, first_tokens_only)
    n_parts = bindings.value("laminax.supervised.training.Loop.n_microbatches", n_microbatches(model, packed))
    is_quicker = packed.n_tokens < padded.n_tokens + (len(padded.shapes) - 1) * tokens_a_shape
    if (
        can_pack(model)
        and n_parts * jax.device_count() == 1
        and is_quicker
        and training.sizes.max() <= _LONGEST_PACKED
    ):
        return packed, PackedBatches(evaluation, batch_size, first_tokens_only)
    return padded, PaddedBatches(evaluation, batch_size, tokens_a_shape)


def n_microbatches(model: Pretrained, batches: Batches) -> int:
    return math.ceil(max(map(math.prod, batches.shapes)) * _size(model) / _ACTIVATIONS_AT_ONCE)


def _size(model: Pretrained) -> int:
    return model.description.settings["d_model"] * model.description.settings["n_layers"]
