"""Loading one part of a run's model, such as its encoder."""

from collections.abc import Callable
from typing import Any

from laminax import trees
from laminax.checkpoints import Checkpoint
from laminax.errors import CheckpointError, LayerError, did_you_mean
from laminax.layers import Layer, layer_at
from laminax.layers.base import initialization, loading, tree


def load_part(
    load: Callable[[Checkpoint, Layer | None], Layer], checkpoint: Checkpoint, model: Layer | None, part: str
) -> Layer:
    """The layer at the path `part`, filled by `load`. `model` holds a layer at that path, or is the part."""
    if model is None:
        return layer_at(load(checkpoint, None), part)
    part, signature = part.strip("/"), loading.signature_in(checkpoint)
    if not trees.under(part, checkpoint.weights):
        parts = sorted({path.partition("/")[0] for path in checkpoint.weights})
        raise CheckpointError(
            f'The run has no weights under "{part}".{did_you_mean(part, parts)} '
            f"Its paths start with: {', '.join(parts[:10])}."
        )
    is_inside = any(path == part for _, path in tree.walk(model))
    layer = layer_at(model, part) if is_inside else model
    needs_init = any(it._needs_init for it in tree.layers(layer))
    if needs_init and layer is not model and signature is not None:
        signature = layer_at(initialization.infer(model, signature)[0], part)._input_signature
    _, own_path = next(tree.walk(layer))

    def moved(named: dict[str, Any], group: str = "") -> dict[str, Any]:
        found = trees.under(tree.join(group, part), named)
        return {tree.join(group, tree.join(own_path, path)): it for path, it in found.items()}

    state = moved(checkpoint.state, "model") | moved(checkpoint.state, "average")
    extras = {"input_signature": loading.stored_signature(signature)}
    try:
        return load(Checkpoint(checkpoint.step, moved(checkpoint.weights), state, extras), layer)
    except (CheckpointError, LayerError) as error:
        if not needs_init or layer is not model:
            raise
        raise CheckpointError(
            f'{error}\n"{part}" was laid out for the inputs of the whole model. If it takes others, call its '
            "init first, or give the whole model."
        ) from error
