"""Writes a model for others to load: as a Hugging Face folder, or as a `jax.export` file."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from laminax import shapes
from laminax.arguments import PathLike
from laminax.checkpoints import atomic
from laminax.checkpoints.arrays import Arrays, write_safetensors
from laminax.checkpoints.failures import writing
from laminax.errors import CheckpointError
from laminax.extras import import_extra
from laminax.layers import Layer
from laminax.models.pretrained import sentence_files, tokenizer_files
from laminax.models.pretrained.description import CUSTOM, Description, Pretrained
from laminax.models.pretrained.families import FAMILIES
from laminax.models.pretrained.family import to_theirs
from laminax.models.pretrained.tokenizer import BERTTokenizer, GPT2Tokenizer
from laminax.trees import Tree


def save_pretrained(model: Layer, tokenizer: BERTTokenizer | GPT2Tokenizer, folder: PathLike) -> None:
    """Writes a folder that `transformers` and `from_pretrained` load: weights, head, labels and tokenizer.

    The folder must be new or empty, and appears whole or not at all.
    """
    if not isinstance(model, Pretrained) or model.description.task == CUSTOM:
        raise CheckpointError(
            "Only a model from from_pretrained, with a head chosen by name, has a form that Hugging Face "
            "knows. Any model can be written with save_jax_export."
        )
    description, folder = model.description, Path(folder).expanduser().resolve()
    files = {
        "config.json": _config(description),
        "tokenizer_config.json": tokenizer_files.tokenizer_config(tokenizer),
    }
    if description.pooling or description.task == "embedding":
        width, pooling = description.settings["d_model"], description.pooling or "mean"
        files |= sentence_files.pooling_files(pooling, description.normalize, width, tokenizer.max_length)
    with writing(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise CheckpointError(
                f"{folder} exists and is not an empty folder. Choose another, or remove it."
            )
        with atomic.scratch_folder(folder) as scratch:
            write_safetensors(scratch / "model.safetensors", _arrays(model), {"format": "pt"})
            tokenizer.save(scratch)
            for name, contents in files.items():
                (scratch / name).parent.mkdir(exist_ok=True)
                _write(scratch / name, (json.dumps(contents, indent=2) + "\n").encode())
            atomic.install(scratch, folder)


def _config(description: Description) -> dict[str, Any]:
    family, settings = FAMILIES[description.family], description.settings
    config: dict[str, Any] = {
        "model_type": description.family,
        "architectures": [family.tasks[description.task]],
    }
    config |= {theirs: settings[ours] for ours, (theirs, _) in family.settings.items()}
    if description.family == "gpt2":
        return config | {"bos_token_id": settings["eos_id"]}
    config["classifier_dropout"] = description.head_dropout
    if labels := ("score",) if description.task == "regression" else description.labels:
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    if description.task == "regression":
        config["problem_type"] = "regression"
    return config


def _arrays(model: Pretrained) -> Arrays:
    description, family = model.description, FAMILIES[model.description.family]
    weights = _weights_of(model)
    is_bare = family.tasks[description.task] == "BertModel"
    places = {
        name if is_bare else family.prefix + name: place
        for name, place in family.body(description.settings["n_layers"]).items()
        # These classes of `transformers` have no pooler.
        if not (name.startswith("pooler.") and description.task in ("tagging", "masked_lm"))
    }
    places |= family.heads.get(description.task, {})
    return {name: to_theirs(weights, place) for name, place in places.items()}


def save_jax_export(
    model: Layer,
    path: PathLike,
    input_signature: Tree = None,
    *,
    platforms: Sequence[str] | None = None,
) -> None:
    """Writes the model in `eval` mode, weights included, as a file that JAX runs without laminax.

        outputs = jax.export.deserialize(bytearray(Path(path).read_bytes())).call(*batch)

    The call takes one argument for each input, at any batch size. A pretrained model also takes any length
    up to its positions; any other needs `input_signature`, which fixes all axes but the first. The file runs
    on `platforms`, such as `["cpu", "cuda"]`, by default only this one; an older JAX may not read it.
    """
    import_extra("flatbuffers", "export", "Writing a jax.export file")
    if input_signature is not None:
        signature, limits = input_signature, []
    elif isinstance(model, Pretrained):
        signature, limits = model.description.input_signature, [f"length <= {model.description.max_len}"]
    else:
        raise CheckpointError(f"Exporting {model.name} needs the input_signature of one batch.")
    _weights_of(model)
    batch, length = jax.export.symbolic_shape("batch, length", constraints=limits)

    def freed(leaf: shapes.ShapeDtype) -> jax.ShapeDtypeStruct:
        shape = (batch, length) if input_signature is None else (batch, *leaf.shape[1:])
        return jax.ShapeDtypeStruct(shape[: len(leaf.shape)], leaf.dtype)

    def run(*inputs: jax.Array) -> Tree:
        return model.forward_with_state(inputs[0] if model.n_in == 1 else inputs, mode="eval")[0]

    inputs = jax.tree.map(freed, shapes.signature(signature))
    exported = jax.export.export(jax.jit(run), platforms=platforms)(
        *([inputs] if model.n_in == 1 else inputs)
    )
    path = Path(path).expanduser()
    with writing(path), atomic.scratch_folder(path) as scratch:
        _write(scratch / "model", exported.serialize())
        (scratch / "model").replace(path)


def _weights_of(model: Layer) -> dict[str, np.ndarray]:
    if not (weights := jax.device_get(model.named_weights())):
        raise CheckpointError(f"{model.name} has no weights to export. Load or initialise it first.")
    return weights


def _write(path: Path, contents: bytes | bytearray) -> None:
    with path.open("wb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())
