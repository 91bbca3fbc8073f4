import jax
import numpy as np
import pytest

from laminax.errors import CheckpointError, ConfigError
from laminax.models import BERT, GPT2, from_pretrained
from laminax.supervised.decoding import autoregressive_sample
from tests.models.pretrained.samples import gpt2_forward, write_files, write_gpt2

IDS = [3, 4, 0, 1, 2]


def test_each_position_scores_the_next_token_as_in_the_paper(tmp_path):
    model, _ = from_pretrained(write_gpt2(tmp_path))
    np.testing.assert_allclose(jax.jit(model)(np.array([IDS]))[0], gpt2_forward(IDS), atol=2e-5)


def test_a_shifted_model_reads_the_end_of_text_id_first(tmp_path):
    model = GPT2(init_checkpoint=write_gpt2(tmp_path), shift=True, mode="eval")
    np.testing.assert_allclose(jax.jit(model)(np.array([IDS]))[0], gpt2_forward([5, *IDS[:-1]]), atol=2e-5)


@pytest.mark.parametrize("shift", [False, True])
def test_cached_decoding_gives_the_greedy_tokens_of_full_passes(tmp_path, shift):
    model = GPT2(init_checkpoint=write_gpt2(tmp_path), shift=shift)
    expected = [5] * shift + IDS
    for _ in range(5):
        expected.append(int(gpt2_forward(expected)[-1].argmax()))
    tokens = autoregressive_sample(
        model, np.array([IDS]), temperature=0, start_id=5, eos_id=None, max_length=5
    )
    assert tokens.tolist() == [expected[-5:]]


def test_the_tokenizer_is_built_from_the_merges_and_knows_the_end_of_text(tmp_path):
    _, tokenizer = from_pretrained(write_gpt2(tmp_path))
    assert (tokenizer.encode("ab ab b<|endoftext|>"), tokenizer.eos_id) == ([3, 4, 2, 1, 5], 5)
    assert tokenizer.decode([3, 4, 5]) == "ab ab"


def test_another_attention_or_family_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="is a gpt2 model"):
        BERT(init_checkpoint=write_gpt2(tmp_path))
    with pytest.raises(CheckpointError, match="scale_attn_by_inverse_layer_idx"):
        from_pretrained(write_gpt2(tmp_path, scale_attn_by_inverse_layer_idx=True))


def test_the_tokenizers_config_decides_on_a_leading_space_as_in_transformers(tmp_path):
    from_pretrained(write_gpt2(tmp_path))[1].save(tmp_path)
    write_files(tmp_path, {"tokenizer_config.json": {"add_prefix_space": True}})
    assert from_pretrained(tmp_path)[1].encode("ab") == [4]


def test_a_config_that_names_another_file_of_weights_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="transformers_weights"):
        from_pretrained(write_gpt2(tmp_path, transformers_weights="other.safetensors"))
