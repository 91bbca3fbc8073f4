"""Each setting of a checkpoint is obeyed, or named in a message.

The ids and the tokens were recorded from `transformers` 5.27, and the tests marked `peers` check them again.
"""

import json

import jax
import numpy as np
import pytest

from laminax import config as gin_config
from laminax import pipelines
from laminax.errors import CheckpointError, ConfigError, LaminaxError
from laminax.models import (
    GPT2,
    BERTTokenizer,
    Description,
    Pretrained,
    from_pretrained,
    pretrained_tokenizer,
    save_pretrained,
)
from laminax.models.pretrained import get_family
from laminax.supervised import train
from laminax.supervised.decoding import autoregressive_sample, beam_search
from tests.models.pretrained import samples
from tests.models.pretrained.samples import bert_arrays, bert_forward, write_bert, write_files, write_gpt2

CONFIG, MAP, GENERATION = "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"
SENTENCE = samples.sentence_files("Transformer", "Pooling", "Normalize", pooling_mode_mean_tokens=True)
TOKENIZERS = [
    (write_bert, {CONFIG: {"split_special_tokens": True}}, "a [MASK]", [2, 13, 1, 1, 1, 3]),
    (write_bert, {MAP: {"additional_special_tokens": ["<x>"]}}, "a<x>", [2, 13, 18, 3]),
    (write_bert, {CONFIG: {"image_token": "<x>", "bos_token": "<y>"}}, "<x><y>", [2, 19, 18, 3]),
    (write_bert, {CONFIG: {"cls_token": "all"}, MAP: {"cls_token": "no"}}, "a", [8, 13, 3]),
    (write_bert, {CONFIG: {"added_tokens_decoder": {}}, MAP: {"cls_token": "no"}}, "a", [2, 13, 3]),
    (write_gpt2, {CONFIG: {"split_special_tokens": True, "pad_token": "b"}}, "ab", [3]),
    (write_gpt2, {CONFIG: {"pad_token": "b"}}, "ab", [0, 1]),
    (
        write_gpt2,
        {CONFIG: {"add_bos_token": True, "bos_token": "<s>", "add_eos_token": True}},
        "ab",
        [6, 3, 5],
    ),
]
NOT_CAUSAL = [-0.190626, -0.106112, -1.475721]  # The first logits for the ids 0, 4, 1.
PROMPT = [0, 4]
GENERATIONS = [  # With no settings, it writes the id 3 for ever.
    ({"repetition_penalty": 30.0, "suppress_tokens": [3, 99]}, [1, 4, 5, 2, 4, 4, 4, 4]),
    ({"no_repeat_ngram_size": 2, "eos_token_id": [99, 3, 1], "min_new_tokens": 3}, [4, 5, 4, 3]),
]


def ids_of(model, **settings):
    return autoregressive_sample(model, [PROMPT], temperature=0, max_length=8, **settings)[0].tolist()


@pytest.mark.parametrize(("write", "files", "text", "ids"), TOKENIZERS)
def test_a_tokenizers_settings_are_obeyed_saved_and_exported(tmp_path, write, files, text, ids):
    tokenizer = pretrained_tokenizer(write_files(write(tmp_path / "in", vocab_size=30), files))
    assert tokenizer.encode(text) == ids
    tokenizer.save(tmp_path)
    assert type(tokenizer).from_folder(tmp_path).encode(text) == ids
    family = get_family(json.loads((tmp_path / "in/config.json").read_text())["model_type"])
    write_files(write(tmp_path / "out", vocab_size=30), family.tokenizer.files(tokenizer))
    assert pretrained_tokenizer(tmp_path / "out").encode(text) == ids


@pytest.mark.parametrize(("settings", "tokens"), GENERATIONS)
def test_generation_settings_are_obeyed_and_exported(tmp_path, settings, tokens):
    model, tokenizer = from_pretrained(write_files(write_gpt2(tmp_path / "in"), {GENERATION: settings}))
    assert ids_of(model) == tokens
    save_pretrained(model, tokenizer, tmp_path / "out")
    assert json.loads((tmp_path / "out" / GENERATION).read_text()) == settings


@pytest.mark.peers
def test_the_recorded_values_are_those_of_transformers(tmp_path):
    import torch
    import transformers

    for index, (write, files, text, ids) in enumerate(TOKENIZERS):
        folder = write_files(write(tmp_path / f"tokenizer_{index}"), files)
        assert transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids == ids
    for index, (settings, tokens) in enumerate(GENERATIONS):
        folder = write_files(write_gpt2(tmp_path / f"model_{index}"), {GENERATION: settings})
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert theirs.generate(torch.tensor([PROMPT]), max_new_tokens=8)[0, 2:].tolist() == tokens
    theirs = transformers.AutoModelForCausalLM.from_pretrained(write_gpt2(tmp_path / "all", is_causal=False))
    np.testing.assert_allclose(
        theirs(torch.tensor([[0, 4, 1]])).logits[0, 0, :3].detach(), NOT_CAUSAL, atol=1e-4
    )


def test_the_sides_of_padding_and_truncation_are_obeyed_and_exported(tmp_path):
    config = {"padding_side": "left", "truncation_side": "left", "model_max_length": 4}
    save_pretrained(*from_pretrained(write_bert(tmp_path / "in", files={CONFIG: config})), tmp_path / "out")
    assert config.items() <= json.loads((tmp_path / "out" / CONFIG).read_text()).items()
    tokenizer = BERTTokenizer.from_folder(tmp_path / "out")
    assert tokenizer.encode_batch(["all work and", "no"])[0].tolist() == [[2, 6, 7, 3], [0, 2, 8, 3]]
    assert tokenizer.pad(tokenizer.encode_each(["no"]), 4)[0].tolist() == [[2, 8, 3, 0]]


def test_embed_cuts_its_vectors_and_treats_each_text_as_if_it_were_alone(tmp_path):
    files = SENTENCE | {
        "config_sentence_transformers.json": {"truncate_dim": 3},
        CONFIG: {"padding_side": "left"},
    }
    model, tokenizer = from_pretrained(write_bert(tmp_path / "in", files=files), "embedding")
    save_pretrained(model, tokenizer, tmp_path / "out")
    (tmp_path / "texts.txt").write_text("no\nall [PAD] work [PAD]\n")
    assert pipelines.embed(tmp_path / "out", tmp_path / "texts.txt", tmp_path / "out.npy") == (2, 3)
    mean = bert_forward(bert_arrays(), [2, 8, 3], [0] * 3)[1].mean(axis=0)
    expected = (
        (mean / np.linalg.norm(mean))[:3],
        jax.jit(model)(tokenizer.encode_batch(["all [PAD] work [PAD]"]))[0],
    )
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=2e-5)


def test_a_gpt2_that_is_not_causal_sees_ahead_and_does_not_generate(tmp_path):
    save_pretrained(*from_pretrained(write_gpt2(tmp_path / "in", is_causal=False)), tmp_path / "out")
    model, _ = from_pretrained(tmp_path / "out")
    np.testing.assert_allclose(jax.jit(model)(np.array([[0, 4, 1]]))[0, 0, :3], NOT_CAUSAL, atol=1e-4)
    with pytest.raises(ConfigError, match="is_causal"):
        ids_of(model)


def test_an_alias_wins_and_a_stale_end_id_gives_way_to_the_tokenizers(tmp_path):
    write_gpt2(tmp_path, num_attention_heads=4, eos_token_id=50256)
    settings = GPT2(init_checkpoint=tmp_path, shift=True).description.settings
    assert (settings["n_heads"], settings["eos_id"]) == (4, 5)


def test_an_end_id_does_not_make_an_ordinary_piece_special(tmp_path):
    tokenizer = pretrained_tokenizer(write_gpt2(tmp_path, eos_token_id=[1, 5]))
    assert (tokenizer.encode("ab"), tokenizer.decode([1]), tokenizer.eos_id) == ([3], "b", 1)


def test_settings_in_the_config_count_only_if_there_is_no_generation_config(tmp_path):
    write_gpt2(tmp_path, repetition_penalty=2.0, max_length=20, do_sample=False, typical_p=1.0)
    assert from_pretrained(tmp_path)[0].description.generation == {"eos_token_id": 5, "repetition_penalty": 2}
    write_files(tmp_path, {GENERATION: {"top_k": 3, "transformers_version": "4"}})
    assert from_pretrained(tmp_path)[0].description.generation == {"top_k": 3}
    assert GPT2(init_checkpoint=tmp_path, eos_id=2).traits.generation.end_ids == (2,)


def test_a_description_from_before_generation_settings_ends_at_its_own_id(tmp_path):
    description = from_pretrained(write_gpt2(tmp_path))[0].description
    stored = json.loads(description.to_json())
    del stored["generation"], stored["truncate_dim"], stored["settings"]["is_causal"]
    assert Pretrained(Description.from_json(json.dumps(stored))).traits.generation.end_ids == (5,)


@pytest.mark.parametrize(
    ("settings", "decode"),
    [
        ({"stop_strings": ["b"]}, ids_of),
        ({"repetition_penalty": -1}, ids_of),
        ({"suppress_tokens": "b"}, ids_of),
        ({"num_beams": 4}, ids_of),
        ({"typical_p": 0.5}, lambda model: autoregressive_sample(model, max_length=2)),
        ({"num_beam_groups": 2}, lambda model: beam_search(model, max_length=2)),
    ],
)
def test_a_generation_setting_is_refused_only_when_it_would_count(tmp_path, settings, decode):
    model, _ = from_pretrained(write_files(write_gpt2(tmp_path), {GENERATION: settings}))
    [name] = settings
    with pytest.raises(ConfigError, match=f"sets {name} to .*generation={{'{name}': None}}"):
        decode(model)
    assert ("greedy" in model.traits.generation.refusals) == (decode is ids_of)
    assert not from_pretrained(tmp_path, generation={name: None})[0].traits.generation.refusals


def test_a_misspelt_change_of_the_generation_settings_is_refused(tmp_path):
    with pytest.raises(ConfigError, match='Did you mean "repetition_penalty"'):
        from_pretrained(write_gpt2(tmp_path), generation={"repetition_penality": 2})


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"config.json": samples.BERT_CONFIG | {"is_causal": True}}, "is_causal"),
        ({"config.json": samples.BERT_CONFIG | {"per_layer_config": {"0": {}}}}, "per_layer_config"),
        ({"config.json": samples.BERT_CONFIG | {"tokenizer_class": "OtherTokenizer"}}, "tokenizer_class"),
        ({CONFIG: {"padding_side": "both"}}, "padding_side"),
        ({CONFIG: {"pad_token": "[UNK]"}}, "pad_token"),
        ({CONFIG: {"sep_token": "<absent>"}}, "sep_token"),
        ({CONFIG: {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}}, "auto_map"),
        ({"added_tokens.json": {"jax": 25}}, '"jax" the id 25'),
        (
            SENTENCE | {"sentence_bert_config.json": {"config_kwargs": {"num_hidden_layers": 0}}},
            "config_kwargs",
        ),
        (SENTENCE | {"config_sentence_transformers.json": {"truncate_dim": 0}}, "truncate_dim"),
        (
            SENTENCE | {"2_Normalize/config.json": {"module_input_name": "token_embeddings"}},
            "module_input_name",
        ),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, files, name):
    with pytest.raises(LaminaxError, match=name):
        from_pretrained(write_bert(tmp_path, files=files))


def test_an_unknown_setting_gets_a_warning_and_a_harmless_one_does_not(tmp_path, caplog):
    write_gpt2(tmp_path, n_ctx=12, torch_dtype="float32", novelty=1)
    from_pretrained(write_files(tmp_path, {CONFIG: {"stride": 0, "flavour": "x"}, GENERATION: {"zeal": 2}}))
    assert caplog.messages == [
        f"Ignoring unknown settings in the {file} of {tmp_path}: {name}."
        for file, name in [("config.json", "novelty"), (CONFIG, "flavour"), (GENERATION, "zeal")]
    ]


def test_keeping_the_case_against_the_default_of_transformers_is_said(tmp_path, caplog):
    pretrained_tokenizer(write_bert(tmp_path, pieces=[*samples.PIECES[:-1], "Jack"]))
    assert "does not set do_lower_case" in caplog.text


def test_a_tied_weight_loads_from_either_name_and_must_not_differ_between_them(tmp_path):
    arrays, own = bert_arrays(), "bert.embeddings.word_embeddings.weight"
    table = arrays.pop(own)
    arrays["cls.predictions.decoder.weight"] = table
    model, _ = from_pretrained(write_bert(tmp_path / "one", arrays), "masked_lm")
    np.testing.assert_array_equal(model.named_weights()["embeddings/tokens/table"], table)
    with pytest.raises(CheckpointError, match=r"decoder\.weight.* differs from"):
        from_pretrained(write_bert(tmp_path / "two", arrays | {own: table + 1}), "masked_lm")


@pytest.mark.parametrize(
    ("strips", "spans"), [(True, [(0, 1), (1, 2), (2, 3), (4, 6)]), (False, [(0, 3), (4, 6)])]
)
def test_offsets_follow_a_character_that_loses_its_accent_and_becomes_punctuation(tmp_path, strips, spans):
    tokenizer = pretrained_tokenizer(write_bert(tmp_path, files={CONFIG: {"strip_accents": strips}}))
    assert tokenizer.encode_each(["x\N{NOT LESS-THAN}y no"], align=True)[0].offsets[1:-1] == spans


@pytest.mark.slow
def test_a_run_keeps_the_settings_of_its_checkpoint_when_that_is_gone(tmp_path):
    settings = {"suppress_tokens": [0, 2, 3, 4, 5], "max_new_tokens": 3}
    source = write_files(
        write_gpt2(tmp_path / "source"), {GENERATION: settings, CONFIG: {"padding_side": "left"}}
    )
    (tmp_path / "text.txt").write_text("ab ab b a\n" * 200)
    bindings = [
        f"checkpoint = '{source}'",
        "text_inputs.context = 8",
        "train.steps = 1",
        "train.eval_steps = 1",
    ]
    gin_config.parse("gpt2_finetune", [*bindings, f"text_inputs.path = '{tmp_path / 'text.txt'}'"])
    train(tmp_path / "run")
    source.rename(tmp_path / "gone")
    assert "".join(pipelines.generate(tmp_path / "run", "a")) == "bbb"
    pipelines.export(tmp_path / "run", tmp_path / "out")
    assert json.loads((tmp_path / "out" / GENERATION).read_text()) == settings
    assert pretrained_tokenizer(tmp_path / "out").padding_side == "left"


def test_export_keeps_what_only_sentence_transformers_uses(tmp_path):
    settings = {"prompts": {"query": "all "}, "similarity_fn_name": "dot"}
    files = SENTENCE | {"config_sentence_transformers.json": settings}
    save_pretrained(*from_pretrained(write_bert(tmp_path / "in", files=files), "embedding"), tmp_path / "out")
    written = json.loads((tmp_path / "out/config_sentence_transformers.json").read_text())
    assert settings.items() <= written.items()


def test_a_top_k_of_50_counts_in_a_config_that_samples(tmp_path):
    model, _ = from_pretrained(write_gpt2(tmp_path, do_sample=True, top_k=50))
    assert model.description.generation["top_k"] == 50
