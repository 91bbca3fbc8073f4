"""LoRA adapters in the format of Hugging Face's PEFT library, read and written."""

import contextlib
import dataclasses
import json
import logging
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from laminax.arguments import PathLike, is_number
from laminax.checkpoints.arrays import Arrays, open_safetensors, read_safetensors
from laminax.checkpoints.failures import reading
from laminax.checkpoints.torch_files import read_torch_checkpoint
from laminax.errors import CheckpointError
from laminax.layers import Unembedding, set_named_weights
from laminax.layers.adapters import LoRAEmbedding, adapters_in, lora_arguments
from laminax.layers.base import tree
from laminax.layers.freezing import frozen_paths
from laminax.models.pretrained import exporting, generation_files, sources, weights
from laminax.models.pretrained.allow_lists import AllowList, names, unset
from laminax.models.pretrained.description import Pretrained
from laminax.models.pretrained.family import Family, NameTable, WeightPaths
from laminax.models.pretrained.sources import ADAPTER_CONFIG, Source, unsupported
from laminax.models.pretrained.tokenizer import PretrainedTokenizer

_WEIGHTS, _OLDER_WEIGHTS, _PREFIX = "adapter_model.safetensors", "adapter_model.bin", "base_model.model."
_FACTORS = {False: ("lora_A.weight", "lora_B.weight"), True: ("lora_embedding_A", "lora_embedding_B")}
_TASK_TYPES = {  # By the end of the name of the model's class.
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForConditionalGeneration": "SEQ_2_SEQ_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
    "": "FEATURE_EXTRACTION",
}
_INITS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base's weights too.
_SETTINGS = AllowList(
    obeyed=names("""
        base_model_name_or_path revision task_type r lora_alpha lora_dropout use_rslora rank_pattern
        alpha_pattern init_lora_weights
    """),
    # The names of the stored arrays say what was adapted.
    harmless=names("""
        target_modules exclude_modules modules_to_save layers_to_transform layers_pattern fan_in_fan_out
        inference_mode auto_mapping peft_version megatron_core qalora_group_size eva_config runtime_config
    """),
    fixed={
        "peft_type": "LORA",
        "bias": "none",
        **dict.fromkeys(names("use_dora use_qalora lora_bias ensure_weight_tying"), False),
        **unset("""
            layer_replication trainable_token_indices target_parameters alora_invocation_tokens use_bdlora
            megatron_config loftq_config corda_config astra_config lora_ga_config velora_config arrow_config
            monteclora_config kasa_config
        """),
    },
)


# Writing.


def save_adapter(
    model: Pretrained, tokenizer: PretrainedTokenizer, folder: PathLike, *, base: str | None = None
) -> None:
    """Writes a model's adapters, and its fully trained layers, as a folder that PEFT loads.

    `base` is the base model's name or folder. It is required unless the adapters were imported. The folder
    must be new or empty, and is written atomically.
    """
    exporting.require_named_head(model)
    if not (adapters := adapters_in(model)):
        raise CheckpointError("This model has no adapters. Fine-tune with --lora, or export the whole model.")
    if (base := base or model.description.lora_base) is None:
        raise CheckpointError("An adapter needs the name of its base model. Pass it as base=.")
    description, frozen = model.description, set(frozen_paths(model))
    trained = exporting.weights_of(model, without=frozen)
    _require_expressible(model)
    arrays: dict[str, Any] = {}
    arguments, ranks, whole = lora_arguments(model), {}, set()
    rank, alpha = arguments["rank"], arguments["alpha"]
    table = exporting.name_table(description)
    for name, target in table.items():
        module, parts = name.rpartition(".")[0], [adapters.get(_layer_of(it)) for it in target.paths]
        if name.endswith(".weight") and any(parts):
            factors = _joined([it and jax.device_get(it._stored["weights"]) for it in parts])
            endings = _FACTORS[isinstance(parts[0], LoRAEmbedding)]
            arrays |= {f"{module}.{ending}": it.T for ending, it in zip(endings, factors, strict=True)}
            ranks[module] = len(factors[1])
        elif target.paths[0] in trained:
            arrays[name] = weights.to_theirs(trained, target)
            whole.add("classifier" if name.startswith("classifier.") else module)  # PEFT takes all of that.
    short = {module.rpartition(".")[2] for module in ranks}
    is_every = all(
        name[:-7] in ranks for name in table if name.endswith(tuple(f".{it}.weight" for it in short))
    )
    wider = {module: it for module, it in ranks.items() if it != rank}
    kind = model.family.tasks[description.task]
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "task_type": next(it for ending, it in _TASK_TYPES.items() if kind.endswith(ending)),
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": arguments["dropout"],
        "target_modules": sorted(short if is_every else ranks),
        "modules_to_save": sorted(whole) or None,
        "rank_pattern": wider,
        "alpha_pattern": {module: alpha * it / rank for module, it in wider.items()},
        "fan_in_fan_out": any(
            it.paths[0].endswith("/kernel") and not it.is_transposed for it in table.values()
        ),
        "inference_mode": True,
    }
    files = {ADAPTER_CONFIG: config} | model.family.tokenizer.files(tokenizer)
    if description.generation is not None:
        files[generation_files.FILE_NAME] = description.generation
    # PEFT's files have no place for these.
    head = json.dumps({name: getattr(description, name) for name in ("task", "labels", "sentence_settings")})
    arrays = {_PREFIX + name: it for name, it in arrays.items()}
    exporting.write_folder(folder, files, {_WEIGHTS: arrays}, laminax=head)


def _layer_of(path: str) -> str:
    return path.rpartition("/")[0]


def _joined(parts: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Joins the adapters of layers that `transformers` fuses. The ranks add up. A part may be None."""
    width = next(part[1].shape[1] for part in parts if part)
    ups = [
        np.pad(part[1], [(0, 0), (index * width, (len(parts) - 1 - index) * width)])
        for index, part in enumerate(parts)
        if part
    ]
    return np.concatenate([part[0] for part in parts if part], axis=1), np.concatenate(ups)


def _require_expressible(model: Pretrained) -> None:
    if model.description.dense:
        raise CheckpointError("PEFT cannot store this model's Dense modules. Export the merged model.")
    for layer, path in tree.walk(model):
        if isinstance(layer, Unembedding) and layer.named_weights().keys() - set(frozen_paths(layer)):
            raise CheckpointError(
                f"The tied output layer {path} is trained, which PEFT would untie. Export the merged model."
            )
    outline = tree.copies_of(model)[id(model)]
    for layer in tree.layers(outline):  # With no weights, merging costs no memory.
        layer._stored, layer._is_initialized = dict.fromkeys(tree.KINDS, tree.EMPTY), False
    exporting.require_unchanged(outline.merged())


# Reading.


@dataclasses.dataclass(frozen=True)
class Adapter:
    """The contents of an adapter's folder. The arrays have the names of the model in `transformers`."""

    source: Source
    config: dict[str, Any]
    arrays: Arrays
    head: dict[str, Any]  # The fields of a `Description` that `save_adapter` noted.

    @property
    def base(self) -> str:
        if not isinstance(base := self.config.get("base_model_name_or_path"), str) or not base:
            raise CheckpointError(
                f"{self.source.name} does not name its base model. Load that, and give it to load_adapter."
            )
        return base

    def task_and_labels(self, base_config: dict[str, Any]) -> tuple[str | None, list[str] | None]:
        """The task and labels of the head that it was trained with. None keeps the base model's."""
        if self.head:
            return self.head["task"], self.head["labels"] or None
        kind = self.config.get("task_type")
        found = [
            len(it) for name, it in self.arrays.items() if re.match(r"classifier(\.out_proj)?\.weight", name)
        ]
        if kind not in ("SEQ_CLS", "TOKEN_CLS") or not found:
            return "qa" if kind == "QUESTION_ANS" else None, None
        if (kind, found[0]) == ("SEQ_CLS", 1):
            return "regression", None
        named = own if len(own := base_config.get("id2label") or {}) == found[0] else {}
        labels = [named.get(str(index), f"LABEL_{index}") for index in range(found[0])]
        return "classification" if kind == "SEQ_CLS" else "tagging", labels

    @contextlib.contextmanager
    def loading_base(self) -> Iterator[None]:
        """Suppresses the warning about a randomly initialised head, if this adapter supplies the head."""
        brought = [name for name in self.arrays if ".lora_" not in name]
        brings_pooler = any("pooler." in name for name in brought)

        def should_log(record: logging.LogRecord) -> bool:
            missing = getattr(record, "missing", ())
            lacks_pooler = not brings_pooler and any("pooler/" in path for path in missing)
            return lacks_pooler or not brought or not missing

        logging.getLogger("laminax").addFilter(should_log)
        try:
            yield
        finally:
            logging.getLogger("laminax").removeFilter(should_log)

    def scale(self, module: str, rank: int) -> float:
        """A module's LoRA scale. The first key of `alpha_pattern` that matches the name's end applies."""
        patterns = (self.config.get("alpha_pattern") or {}).items()
        matching = (it for key, it in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        if (
            not is_number(alpha := next(matching, self.config.get("lora_alpha", 8)))
            or not 0 < alpha < math.inf
        ):
            raise ValueError(f"its lora_alpha is {alpha!r}")
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)


def read_adapter(source: Source) -> Adapter:
    if not source.has(ADAPTER_CONFIG):
        raise CheckpointError(f"{source.name} is not an adapter: it has no {ADAPTER_CONFIG}.")
    _SETTINGS.check(source, ADAPTER_CONFIG, config := source.read_json(ADAPTER_CONFIG))
    if (init := config.get("init_lora_weights", True)) not in _INITS:
        raise unsupported(source.name, "init_lora_weights", init, _INITS)
    head: dict[str, Any] = {}
    arrays: dict[str, Any]
    if source.fetch(_WEIGHTS):
        arrays = read_safetensors(source.folder / _WEIGHTS)
        with open_safetensors(source.folder / _WEIGHTS) as file:
            if noted := json.loads((file.metadata() or {}).get("laminax", "null")):
                head = {"task": str(noted["task"]), "labels": list(noted["labels"])}
                head["sentence_settings"] = noted["sentence_settings"] and {**noted["sentence_settings"]}
    elif source.fetch(_OLDER_WEIGHTS):
        arrays = read_torch_checkpoint(source.folder / _OLDER_WEIGHTS)
    else:
        raise CheckpointError(f"{source.name} has no {_WEIGHTS}.")
    return Adapter(
        source, config, {name.removeprefix(_PREFIX): np.asarray(it) for name, it in arrays.items()}, head
    )


def load_adapter(model: Pretrained, name_or_path: PathLike, *, revision: str | None = None) -> Pretrained:
    """Returns this base model with a PEFT LoRA adapter added. As after `tl.lora`, the rest is frozen.

    `from_pretrained` takes an adapter too, and loads the base that it names.
    """
    return with_adapter(model, read_adapter(sources.find(name_or_path, revision)))


def with_adapter(model: Pretrained, adapter: Adapter) -> Pretrained:
    source, description = adapter.source.name, model.description
    if adapters_in(model):
        raise CheckpointError(f"{source} cannot be applied to a model that has adapters. Use model.merged().")
    table = model.family.weight_names(description.settings) | description.head_names
    factors: dict[str, Any] = {}
    whole: Arrays = {}
    with reading(source):
        for name, array in adapter.arrays.items():
            module, _, ending = name.partition(".lora_")
            endings = next((it for it in _FACTORS.values() if f"lora_{ending}" in it), None)
            target = _target(
                model.family,
                table,
                f"{module}.weight" if endings else name.replace(".base_layer.", "."),
                source,
            )
            if not endings:
                whole |= weights.to_ours(name, array, target)
            elif module not in factors:
                down, up = (adapter.arrays[f"{module}.{it}"].astype(np.float32).T for it in endings)
                factors[module] = target, down, up, adapter.scale(module, len(up))
        if not factors:
            raise ValueError("it holds no LoRA weights")
        # Adapters of lower rank are padded with zeros, and other scales are folded into `lora_b`.
        rank, scale = max((len(up), scale) for _, _, up, scale in factors.values())
        values: Arrays = {}
        for target, down, up, own_scale in factors.values():
            spare = 0, rank - len(up)
            parts = np.split(
                np.pad(up * np.float32(own_scale / scale), [spare, (0, 0)]), len(target.paths), 1
            )
            for layer, part in zip(map(_layer_of, target.paths), parts, strict=True):
                values |= {f"{layer}/lora_a": np.pad(down, [(0, 0), spare]), f"{layer}/lora_b": part}
        dropout = float(adapter.config.get("lora_dropout") or 0)
    held, layers = model.named_weights(), list(dict.fromkeys(map(_layer_of, values)))
    # PEFT also stores the unchanged matrix of an adapted embedding.
    whole = {
        path: it
        for path, it in whole.items()
        if path.startswith("head/") or path not in held or not np.array_equal(it, held[path])
    }
    trainable = list(dict.fromkeys(map(_layer_of, whole)))
    tied = [it.embedding for it in tree.layers(model) if isinstance(it, Unembedding)]
    tables = {path for layer, path in tree.walk(model) if layer in tied}
    for path in [*(tables & {*layers, *trainable}), *(set(layers) & set(trainable))]:
        problem = "which PEFT unties from the output layer" if path in tables else "beside its adapter"
        raise CheckpointError(f"{source} changes {path}, {problem}. laminax does not implement that.")
    options = {
        "pattern": layers,
        "rank": rank,
        "alpha": scale * rank,
        "dropout": dropout,
        "trainable": trainable,
    }
    adapted = model.adapted(lora=options)
    try:
        set_named_weights(adapted, values | whole)
    except CheckpointError as error:
        raise CheckpointError(f"{source} was made for another model. {error}") from None
    base = adapter.config.get("base_model_name_or_path")
    settings = adapter.head.get("sentence_settings", description.sentence_settings)
    adapted.description = dataclasses.replace(adapted.description, lora_base=base, sentence_settings=settings)
    return adapted


def _target(family: Family, table: NameTable, name: str, source: str) -> WeightPaths:
    spelling = weights.current_name(family, name)
    if (target := table.get(spelling) or table.get(family.tied.get(spelling, ""))) is None:
        raise CheckpointError(f'{source} has weights for "{name}", which this {family.name} model lacks.')
    return target
