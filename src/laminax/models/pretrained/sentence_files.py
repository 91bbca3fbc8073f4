"""The files in which sentence-transformers says how a text's vectors become one."""

from typing import Any

from laminax.models.pretrained.sources import Source, unsupported

_POOLINGS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len",
}
_MODULES = ["Transformer", "Pooling", "Normalize"]
_ADVICE = ' For the encoder alone, pass head="encoder".'


def read_pooling(source: Source) -> tuple[str | None, bool]:
    """The pooling, or None if the checkpoint names none, and whether it is then normalised."""
    modules = source.read_json("modules.json", list)
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if kinds != _MODULES[: len(kinds)]:
        raise unsupported(source.name, "its modules", kinds, [_MODULES], _ADVICE)
    if len(kinds) < 2:
        return None, False
    if prompt := source.read_json("config_sentence_transformers.json").get("default_prompt_name"):
        raise unsupported(source.name, "default_prompt_name", prompt, [None], _ADVICE)
    config = source.read_json(f"{modules[1].get('path')}/config.json")
    flags = [
        _POOLINGS.get(name, name) for name, on in config.items() if name.startswith("pooling_mode_") and on
    ]
    pooling: Any = config.get("pooling_mode") or (flags[0] if len(flags) == 1 else flags)
    pooling = "mean_sqrt_len" if pooling == "mean_sqrt_len_tokens" else pooling
    if pooling not in _POOLINGS.values():
        raise unsupported(source.name, "its pooling", pooling, _POOLINGS.values(), _ADVICE)
    return pooling, "Normalize" in kinds


def pooling_files(pooling: str, normalize: bool, d_model: int, max_length: int) -> dict[str, Any]:
    """The contents of each file, by its name."""
    paths = ["", "1_Pooling", "2_Normalize"][: 3 if normalize else 2]
    return {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(zip(paths, _MODULES, strict=False))
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": d_model}
        | {flag: name == pooling for flag, name in _POOLINGS.items()},
        "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": False},
    }
