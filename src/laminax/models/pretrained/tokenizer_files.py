"""Gathers a checkpoint's many tokenizer files into one definition, and spreads it out again for export."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from laminax.checkpoints.failures import reading
from laminax.errors import CheckpointError
from laminax.models.pretrained.family import unsupported
from laminax.models.pretrained.sources import Source
from laminax.models.pretrained.tokenizer import TOKENIZERS, BERTTokenizer, GPT2Tokenizer

Definition = dict[str, Any]

# The spellings of each special token, BERT's first.
_SPECIAL = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
}
# Settings of tokenizer_config.json, and their names in BERT's normalizer.
_NORMALIZER = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_FIXED = {
    "do_basic_tokenize": True,
    "never_split": [],
    "truncation_side": "right",
    "split_special_tokens": False,
}


def read_tokenizer(source: Source, family: str, settings: Mapping[str, Any]) -> Any:
    """The tokenizer for a model with these settings."""
    config = source.read_json("special_tokens_map.json") | source.read_json("tokenizer_config.json")
    sentences = source.read_json("sentence_bert_config.json")
    for name, value in _FIXED.items() if family == "bert" else ():
        if config.get(name) not in (value, None):
            raise unsupported(source.name, name, config[name], [value])
    limit = sentences.get("max_seq_length") or config.get("model_max_length") or settings["max_len"]

    with reading(f"The tokenizer of {source.name}"):
        definition = source.read_json("tokenizer.json") or _from_vocabulary(source, family, config)
        if family == "bert":
            _set_casing(source, definition, config, sentences.get("do_lower_case", False))
        elif "add_prefix_space" in config and definition["pre_tokenizer"]["type"] == "ByteLevel":
            definition["pre_tokenizer"]["add_prefix_space"] = config["add_prefix_space"]
        vocabulary = _vocabulary(definition)
        if family == "bert":
            spellings = (_content(config.get("pad_token")), *_SPECIAL["pad_token"])
            padding = next((piece for piece in spellings if piece in vocabulary), None)
        else:
            padding = next((piece for piece, id_ in vocabulary.items() if id_ == settings["eos_id"]), None)
    if padding is None:
        role = "padding" if family == "bert" else f"eos_token_id, {settings['eos_id']}"
        raise CheckpointError(f"The tokenizer of {source.name} has no token for {role}.")
    if (n_ids := max(vocabulary.values()) + 1) > settings["vocab_size"]:
        raise CheckpointError(
            f"The tokenizer of {source.name} has {n_ids} ids, but its model only {settings['vocab_size']}."
        )
    text = _finished(definition, padding, int(min(limit, settings["max_len"])))
    return TOKENIZERS[family](text, f"The tokenizer of {source.name}")


def tokenizer_config(tokenizer: BERTTokenizer | GPT2Tokenizer) -> dict[str, Any]:
    """The `tokenizer_config.json` with which `transformers` encodes as `tokenizer` does."""
    definition = json.loads(tokenizer.definition)
    padding = definition["padding"]["pad_token"]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": tokenizer.max_length}
    if isinstance(tokenizer, GPT2Tokenizer):
        inputs = ["input_ids", "attention_mask"]
        return config | {"bos_token": padding, "eos_token": padding, "model_input_names": inputs}
    added = {token["content"] for token in definition["added_tokens"]}
    config |= {
        role: piece for role, spellings in _SPECIAL.items() for piece in spellings[::-1] if piece in added
    }
    if (normalizer := definition.get("normalizer") or {}).get("type") == "BertNormalizer":
        config |= {theirs: normalizer[ours] for theirs, ours in _NORMALIZER.items()}
    return config | {
        "pad_token": padding,
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
    }


def _from_vocabulary(source: Source, family: str, config: Mapping[str, Any]) -> Definition:
    known = (
        ["BertTokenizer", "BertTokenizerFast"] if family == "bert" else ["GPT2Tokenizer", "GPT2TokenizerFast"]
    )
    files = ["vocab.txt"] if family == "bert" else ["vocab.json", "merges.txt"]
    if config.get("tokenizer_class") not in (*known, None):
        raise unsupported(source.name, "tokenizer_class", config["tokenizer_class"], known)
    if not all(map(source.has, files)):
        raise CheckpointError(
            f"{source.name} has no tokenizer: it needs tokenizer.json, or {' and '.join(files)}."
        )
    # Not `splitlines`, which also splits at characters that are pieces.
    lines = (source.folder / files[-1]).read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    if family == "bert":
        definition = _word_pieces(lines, config)
    else:
        definition = _byte_pairs(source.read_json("vocab.json"), lines)
    added: dict[int, Any] = {
        id_: {"content": piece} for piece, id_ in source.read_json("added_tokens.json").items()
    }
    added |= {int(id_): token for id_, token in config.get("added_tokens_decoder", {}).items()}
    for id_, token in sorted(added.items()):
        _add_token(definition, id_, **{"special": False} | token)
    return definition


def _word_pieces(pieces: Sequence[str], config: Mapping[str, Any]) -> Definition:
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    special = {role: _content(config.get(role)) or spellings[0] for role, spellings in _SPECIAL.items()}
    # Google's checkpoints do not record their casing, but only a cased vocabulary has capitalised words.
    is_cased = any(piece.isascii() and piece.isalpha() and not piece.islower() for piece in pieces)
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": not is_cased,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": special["unk_token"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
        "post_processor": {"type": "BertProcessing"}
        | {role: [special[f"{role}_token"], vocabulary[special[f"{role}_token"]]] for role in ("sep", "cls")},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }
    for piece in special.values():
        if piece in vocabulary:
            _add_token(definition, vocabulary[piece], piece)
    return definition


def _byte_pairs(vocabulary: Mapping[str, int], merges: Sequence[str]) -> Definition:
    byte_level = {"type": "ByteLevel", "trim_offsets": False, "use_regex": True, "add_prefix_space": False}
    pairs = [line.split(" ") for line in merges if line and not line.startswith("#version")]
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": pairs},
        "decoder": byte_level,
    }


def _set_casing(
    source: Source, definition: Definition, config: Mapping[str, Any], lowers_first: bool
) -> None:
    normalizer = definition.get("normalizer") or {}
    if normalizer.get("type") == "BertNormalizer":
        normalizer |= {ours: config[theirs] for theirs, ours in _NORMALIZER.items() if theirs in config}
        if lowers_first and not normalizer["lowercase"]:
            normalizer |= {"lowercase": True, "strip_accents": bool(normalizer["strip_accents"])}
    elif lowers_first:
        raise unsupported(source.name, "do_lower_case in sentence_bert_config.json", True, [False])


def _finished(definition: Definition, padding: str, max_length: int) -> str:
    pad_id = _vocabulary(definition)[padding]
    _add_token(definition, pad_id, padding)
    limits = {
        "padding": {"strategy": "BatchLongest", "direction": "Right", "pad_to_multiple_of": None}
        | {"pad_id": pad_id, "pad_type_id": 0, "pad_token": padding},
        "truncation": {
            "direction": "Right",
            "max_length": max_length,
            "strategy": "LongestFirst",
            "stride": 0,
        },
    }
    return json.dumps(definition | limits, ensure_ascii=False)


def _add_token(definition: Definition, id_: int, content: str, special: bool = True, **flags: Any) -> None:
    tokens = definition.setdefault("added_tokens", [])
    if all(token["content"] != content for token in tokens):
        usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
        chosen = {name: flags.get(name, value) for name, value in usual.items()}
        tokens.append({"id": id_, "content": content, "special": special} | chosen)


def _vocabulary(definition: Definition) -> dict[str, int]:
    pieces = definition["model"]["vocab"]
    ids = pieces if isinstance(pieces, dict) else {piece: id_ for id_, (piece, _) in enumerate(pieces)}
    return ids | {token["content"]: token["id"] for token in definition.get("added_tokens", ())}


def _content(token: str | Mapping[str, Any] | None) -> str | None:
    return token["content"] if isinstance(token, Mapping) else token
