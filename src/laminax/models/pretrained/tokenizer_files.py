"""Gathers a checkpoint's many tokenizer files into one definition, and spreads it out again for export."""

import json
from collections.abc import Mapping
from typing import Any

from laminax.checkpoints.failures import reading
from laminax.errors import CheckpointError
from laminax.models.pretrained.sources import Source, unsupported
from laminax.models.pretrained.tokenizer import GPT2Tokenizer, PretrainedTokenizer

Definition = dict[str, Any]  # The contents of a tokenizer.json.
Config = Mapping[str, Any]


class TokenizerFormat:
    """How a family's tokenizer is read and written. As it is, it needs a `tokenizer.json`.

    A family overrides whatever `transformers` does differently for it.
    """

    tokenizer_class: type[PretrainedTokenizer] = GPT2Tokenizer
    # Older checkpoints have these files in place of tokenizer.json, for these classes of `transformers`.
    vocabulary_files: tuple[str, ...] = ()
    vocabulary_classes: tuple[str, ...] = ()

    def from_vocabulary(self, source: Source, config: Config) -> Definition:
        """The definition that `vocabulary_files` stand for."""
        raise NotImplementedError

    def configure(self, definition: Definition, source: Source, config: Config) -> None:
        """Applies the settings of `tokenizer_config.json` that win over the definition's own."""

    def padding_token(self, vocabulary: Mapping[str, int], config: Config, settings: Config) -> str | None:
        """By default, the token that ends a text."""
        return next((piece for piece, id_ in vocabulary.items() if id_ == settings.get("eos_id")), None)

    def exported_config(self, definition: Definition) -> dict[str, Any]:
        """The settings with which `transformers` encodes as the definition does."""
        end = definition["padding"]["pad_token"]
        return {"bos_token": end, "eos_token": end, "model_input_names": ["input_ids", "attention_mask"]}

    def read(self, source: Source, settings: Config) -> Any:
        """The tokenizer for a model with these settings."""
        config = source.read_json("special_tokens_map.json") | source.read_json("tokenizer_config.json")
        limit = source.read_json("sentence_bert_config.json").get("max_seq_length")
        limit = limit or config.get("model_max_length") or settings["max_len"]
        with reading(name := f"The tokenizer of {source.name}"):
            definition = source.read_json("tokenizer.json") or self._read_vocabulary(source, config)
            self.configure(definition, source, config)
            vocabulary = _vocabulary(definition)
            padding = self.padding_token(vocabulary, config, settings)
        if padding is None:
            role = f"eos_token_id, {settings['eos_id']}" if "eos_id" in settings else "padding"
            raise CheckpointError(f"{name} has no token for {role}.")
        if (n_ids := max(vocabulary.values()) + 1) > settings["vocab_size"]:
            raise CheckpointError(f"{name} has {n_ids} ids, but its model only {settings['vocab_size']}.")
        return self.tokenizer_class(
            _with_limits(definition, padding, int(min(limit, settings["max_len"]))), name
        )

    def _read_vocabulary(self, source: Source, config: Config) -> Definition:
        if not self.vocabulary_files or not all(map(source.fetch, self.vocabulary_files)):
            others = f", or {' and '.join(self.vocabulary_files)}" if self.vocabulary_files else ""
            raise CheckpointError(f"{source.name} has no tokenizer: it needs tokenizer.json{others}.")
        if (kind := config.get("tokenizer_class")) not in (*self.vocabulary_classes, None):
            raise unsupported(source.name, "tokenizer_class", kind, self.vocabulary_classes)
        definition = self.from_vocabulary(source, config)
        added: dict[int, Any] = {
            id_: {"content": piece} for piece, id_ in source.read_json("added_tokens.json").items()
        }
        added |= {int(id_): token for id_, token in config.get("added_tokens_decoder", {}).items()}
        for id_, token in sorted(added.items()):
            add_token(definition, id_, **{"special": False} | token)
        return definition


def read_lines(source: Source, file: str) -> list[str]:
    # Not `splitlines`, which also splits at characters that are pieces.
    return (source.folder / file).read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")


def _with_limits(definition: Definition, padding: str, max_length: int) -> str:
    pad_id = _vocabulary(definition)[padding]
    add_token(definition, pad_id, padding)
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


def add_token(definition: Definition, id_: int, content: str, special: bool = True, **flags: Any) -> None:
    tokens = definition.setdefault("added_tokens", [])
    if all(token["content"] != content for token in tokens):
        usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
        chosen = {name: flags.get(name, value) for name, value in usual.items()}
        tokens.append({"id": id_, "content": content, "special": special} | chosen)


def _vocabulary(definition: Definition) -> dict[str, int]:
    pieces = definition["model"]["vocab"]
    ids = pieces if isinstance(pieces, dict) else {piece: id_ for id_, (piece, _) in enumerate(pieces)}
    return ids | {token["content"]: token["id"] for token in definition.get("added_tokens", ())}


def token_text(token: str | Mapping[str, Any] | None) -> str | None:
    return token["content"] if isinstance(token, Mapping) else token
