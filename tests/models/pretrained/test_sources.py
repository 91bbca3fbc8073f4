import shutil
import types

import huggingface_hub.constants
import pytest

from laminax.errors import CheckpointError
from laminax.models import from_pretrained, pretrained_tokenizer
from tests.models.pretrained.samples import write_bert

NAME, COMMIT = "owner/tiny", "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves one model into a cache that is laid out as the real one is."""
    spare = {"pytorch_model.bin": "", "tf_model.h5": "", "onnx/model.onnx": "", "tokenizer_config.json": {}}
    hub = types.SimpleNamespace(folder=write_bert(tmp_path / "remote", files=spare), fetched=[], is_up=True)
    cache = tmp_path / "cache" / "models--owner--tiny"

    def list_files(name, revision):
        if not hub.is_up:
            raise ConnectionError("Network is unreachable")
        if name != NAME:
            error = OSError("Not found")
            error.response = types.SimpleNamespace(status_code=401)
            raise error
        return [path.relative_to(hub.folder).as_posix() for path in hub.folder.rglob("*.*")]

    def download(name, file, revision):
        hub.fetched.append(file)
        for folder in (cache / "refs", cache / "snapshots" / COMMIT):
            folder.mkdir(parents=True, exist_ok=True)
        (cache / "refs" / "main").write_text(COMMIT)
        return shutil.copy(hub.folder / file, cache / "snapshots" / COMMIT)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return hub


def test_only_the_needed_files_are_fetched_and_then_serve_offline(hub):
    from_pretrained(NAME)
    assert hub.fetched == ["config.json", "tokenizer_config.json", "vocab.txt", "model.safetensors"]
    hub.is_up = False
    model, tokenizer = from_pretrained(NAME)
    assert (model.description.max_len, tokenizer.encode("work")) == (16, [2, 6, 3])


def test_no_weights_are_fetched_for_a_tokenizer_a_refused_config_or_a_misspelt_head(hub):
    pretrained_tokenizer(NAME)
    with pytest.raises(ValueError, match="Did you mean"):
        from_pretrained(NAME, "taging")
    write_bert(hub.folder, is_decoder=True)
    with pytest.raises(CheckpointError, match="is_decoder"):
        from_pretrained(NAME)
    assert "model.safetensors" not in hub.fetched


def test_no_network_and_half_a_download_give_one_message(hub):
    pretrained_tokenizer(NAME)
    hub.is_up = False
    with pytest.raises(CheckpointError, match=r'Cannot download "owner/tiny".*unreachable.*no whole copy'):
        from_pretrained(NAME)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/other", "neither a folder nor a model"),
        ("./absent", "There is no folder"),
        ("", "There is no folder"),
        (".", "not a pretrained model"),
        ("remote/model.safetensors", "Give its folder"),
    ],
)
def test_a_wrong_name_gives_one_message(hub, monkeypatch, name, message):
    monkeypatch.chdir(hub.folder.parent)
    with pytest.raises(CheckpointError, match=message):
        from_pretrained(name)
