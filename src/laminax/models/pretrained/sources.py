"""Finds a checkpoint's files: in a folder, on the Hugging Face hub, or in the hub's cache."""

import contextlib
import dataclasses
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from laminax.arguments import PathLike
from laminax.checkpoints import hub_files, tensorflow_files
from laminax.checkpoints.arrays import Arrays
from laminax.checkpoints.failures import reading
from laminax.errors import CheckpointError

_SMALL_FILES = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|modules|sentence_bert_config"
    r"|config_sentence_transformers|\d+_Pooling/config)\.json"
)
_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


@dataclasses.dataclass(frozen=True)
class Source:
    """A folder that holds a checkpoint's small files. Its weights are downloaded only when they are read."""

    name: str  # As the user gave it.
    folder: Path
    remote_files: tuple[str, ...] = ()
    tensorflow_checkpoint: Path | None = None

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def read_json(self, file: str, kind: type = dict) -> Any:
        """A file's contents, which are empty if there is no such file."""
        if not self.has(file):
            return kind()
        with reading(self.folder / file):
            contents = json.loads((self.folder / file).read_bytes())
            if not isinstance(contents, kind):
                raise ValueError(f"it holds a {type(contents).__name__}, not a {kind.__name__}")
        return contents

    @property
    def config(self) -> dict[str, Any]:
        return self.read_json("config.json" if self.has("config.json") else "bert_config.json")

    def read_weights(self) -> Arrays:
        if self.tensorflow_checkpoint:
            return tensorflow_files.read_tensorflow_checkpoint(self.tensorflow_checkpoint)
        self._download_weights()
        return hub_files.read_hub_weights(self.folder)

    def _download_weights(self) -> None:
        for file in _WEIGHTS:
            if file in self.remote_files:
                return self.download([file])
            if (index := f"{file}.index.json") in self.remote_files:
                self.download([index])
                shards = self.read_json(index).get("weight_map", {}).values()
                return self.download(sorted(set(self.remote_files).intersection(shards)))

    def download(self, files: Iterable[str]) -> None:
        for file in files:
            if not self.has(file):
                # The cache names a folder after its commit, so every file comes from the same one.
                _download(self.name, file, revision=self.folder.name)


def find(name_or_path: PathLike, revision: str | None = None) -> Source:
    """A folder or a TensorFlow checkpoint on this machine if there is one, and otherwise a hub model."""
    name = os.fspath(name_or_path)
    path = Path(name).expanduser()
    if name and (os.path.exists(path) or os.path.exists(f"{path}.index")):
        return _on_disk(name, path)
    if not isinstance(name_or_path, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise CheckpointError(
            f'There is no folder "{name}", and a Hugging Face name looks like "google-bert/bert-base-cased".'
        )
    return _on_hub(name, revision)


def _on_disk(name: str, path: Path) -> Source:
    source = Source(name, path if path.is_dir() else path.parent)
    if not source.has("config.json") and not source.has("bert_config.json"):
        raise CheckpointError(
            f"{source.folder} is not a pretrained model: it has no config.json or bert_config.json."
        )
    if not path.is_dir():
        if path.suffix in (".safetensors", ".bin", ".json"):
            raise CheckpointError(f"{path} is one file of a model. Give its folder, {source.folder}.")
    elif not any(path.glob("*.index")) or any(
        source.has(it) or source.has(f"{it}.index.json") for it in _WEIGHTS
    ):
        return source
    return dataclasses.replace(source, tensorflow_checkpoint=path)


def _on_hub(name: str, revision: str | None) -> Source:
    cached = _in_cache(name, revision)
    try:
        if cached:
            _require_hub(name, revision)
        return _from_hub(name, revision)
    except CheckpointError:
        if cached is None:
            raise
    logging.getLogger("laminax").info("Cannot check %s on the hub, so using the copy in the cache.", name)
    return cached


def _require_hub(name: str, revision: str | None) -> None:
    """One try, with a time limit. A listing has no limit, and retries for over 20 s before it gives up."""
    import huggingface_hub

    with _reaching(name):
        url = huggingface_hub.hf_hub_url(name, "config.json", revision=revision)
        huggingface_hub.get_hf_file_metadata(url, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)


def _from_hub(name: str, revision: str | None) -> Source:
    import huggingface_hub

    folder = _download(name, "config.json", revision).parent  # First, since a download has a time limit.
    with _reaching(name):
        files = tuple(huggingface_hub.list_repo_files(name, revision=revision))
    source = Source(name, folder, files)
    source.download(file for file in files if _SMALL_FILES.fullmatch(file))
    if "tokenizer.json" not in files:
        source.download(file for file in _VOCABULARIES if file in files)
    return source


def _in_cache(name: str, revision: str | None) -> Source | None:
    import huggingface_hub

    # The weights are downloaded last, so where they are, the rest is too.
    for file in (*_WEIGHTS, *(f"{it}.index.json" for it in _WEIGHTS)):
        with contextlib.suppress(ValueError):  # The name is not valid.
            if isinstance(path := huggingface_hub.try_to_load_from_cache(name, file, revision=revision), str):
                source = Source(name, Path(path).parent)
                return source if source.has("config.json") else None
    return None


def _download(name: str, file: str, revision: str | None) -> Path:
    import huggingface_hub

    with _reaching(name):
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))


@contextlib.contextmanager
def _reaching(name: str) -> Iterator[None]:
    """One message for each way in which the hub fails."""
    from huggingface_hub import errors

    try:
        yield
    except errors.RemoteEntryNotFoundError as error:
        raise CheckpointError(
            f"{name} on Hugging Face has no {error.response.url.path.rpartition('/')[2]}, so laminax cannot "
            "build it."
        ) from error
    except Exception as error:
        # A download that fails says only that the cache lacks the file, and keeps the reason as its cause.
        cause = (isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__) or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise CheckpointError(
                f'"{name}" is neither a folder nor a model that Hugging Face will serve. Check the name and '
                "any revision; a private or gated model also needs `hf auth login`."
            ) from error
        reason = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
        raise CheckpointError(
            f'Cannot download "{name}" from Hugging Face ({reason}), and the cache has no whole copy. '
            "Try again when the hub can be reached, or give the path of a folder that holds the model."
        ) from error
