"""The files in which sentence-transformers says how a text's vectors become one."""

from typing import Any

from laminax.errors import CheckpointError
from laminax.models.pretrained import allow_lists
from laminax.models.pretrained.allow_lists import AllowList, Config
from laminax.models.pretrained.sources import Source, unsupported

_POOLINGS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len",
}
_MODULES = ["Transformer", "Pooling", "Normalize"]
_MODEL_FILE = "config_sentence_transformers.json"
_ADVICE = ' For the encoder alone, pass head="encoder".'


def read_transformer_config(source: Source) -> Config:
    """The settings that reach the tokenizer. Older versions named the file after the model."""
    return source.read_json(_transformer_file(source))


def read_pooling(source: Source) -> dict[str, Any]:
    """The fields of a `Description` that say how to pool; none if the checkpoint names no pooling."""
    modules = source.read_json("modules.json", list)
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if kinds != _MODULES[: len(kinds)]:
        raise unsupported(source.name, "its modules", kinds, [_MODULES], _ADVICE)
    if len(kinds) < 2:
        return {}

    def read(file: str, allowed: AllowList) -> Config:
        allowed.check(source, file, config := source.read_json(file), _ADVICE)
        return config

    files = [f"{module.get('path')}/config.json" for module in modules]
    if modules[0].get("path") and source.has(files[0]):
        raise unsupported(source.name, "the path of its Transformer", modules[0]["path"], [""], _ADVICE)
    read(_transformer_file(source), allow_lists.SENTENCE_TRANSFORMER)
    if "Normalize" in kinds:
        read(files[2], allow_lists.SENTENCE_NORMALIZE)
    model = read(_MODEL_FILE, allow_lists.SENTENCE_MODEL)
    if (prompt := model.get("default_prompt_name")) and (model.get("prompts") or {}).get(prompt) != "":
        raise unsupported(source.name, "default_prompt_name", prompt, [None], _ADVICE)
    if (width := model.get("truncate_dim")) is not None and not (type(width) is int and width > 0):
        raise CheckpointError(f"{source.name} sets truncate_dim to {width!r}, which cannot be used.")

    flags = {name: on for name, on in source.read_json(files[1]).items() if name.startswith("pooling_mode_")}
    pooler = read(files[1], allow_lists.SENTENCE_POOLING | AllowList(obeyed=flags))
    modes = (
        pooler.get("pooling_mode")
        or [_POOLINGS.get(name, name) for name, on in flags.items() if on]
        or "mean"
    )
    pooling: Any = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
    pooling = "mean_sqrt_len" if pooling == "mean_sqrt_len_tokens" else pooling
    if pooling not in _POOLINGS.values():
        raise unsupported(source.name, "pooling_mode", pooling, _POOLINGS.values(), _ADVICE)
    unused = {name: model[name] for name in ("prompts", "similarity_fn_name") if model.get(name)}
    unused |= {"include_prompt": False} if pooler.get("include_prompt") is False else {}
    fields = {"pooling": pooling, "normalize": "Normalize" in kinds, "truncate_dim": width}
    return fields | {"sentence_settings": unused or None}


def _transformer_file(source: Source) -> str:
    found = sorted(path.name for path in source.folder.glob("sentence_*_config.json"))
    return next(filter(source.has, ["sentence_bert_config.json", *found]), "sentence_bert_config.json")


def pooling_files(
    pooling: str, normalize: bool, truncate_dim: int | None, d_model: int, max_length: int, others: Config
) -> dict[str, Any]:
    """The contents of each file, by its name. `others` are the `sentence_settings` of a `Description`."""
    of_pooler = {name: it for name, it in others.items() if name == "include_prompt"}
    paths = ["", "1_Pooling", "2_Normalize"][: 3 if normalize else 2]
    return {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(zip(paths, _MODULES, strict=False))
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": d_model}
        | {flag: name == pooling for flag, name in _POOLINGS.items()}
        | of_pooler,
        "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": False},
        _MODEL_FILE: {"truncate_dim": truncate_dim}
        | {name: it for name, it in others.items() if name not in of_pooler},
    }
