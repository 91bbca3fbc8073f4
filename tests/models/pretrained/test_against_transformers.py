"""Real checkpoints, downloaded by name. Run with `-s` to see the differences."""

import os
import random
import subprocess
import sys
import unicodedata

import jax
import numpy as np
import pytest

from laminax.models import from_pretrained, pretrained_tokenizer, save_pretrained
from laminax.supervised.decoding import autoregressive_sample

pytestmark = pytest.mark.peers

TINY, BASE = "google/bert_uncased_L-2_H-128_A-2", "google-bert/bert-base-uncased"
MINI, NER = "sentence-transformers/all-MiniLM-L6-v2", "dslim/bert-base-NER"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TEXTS = ["Zoë Müller left São Paulo for a naïve café in İzmir.", "東京は日本の首都です。中文也可以 ☃", "Ok"]
PAIRS = ["She works for the United Nations.", "한국어", "Ångström's unaffable co-workers didn't say much."]


@pytest.fixture(scope="module")
def transformers():
    import torch
    import transformers

    with torch.no_grad():
        yield transformers


def their_batch(transformers, name, *texts):
    return transformers.AutoTokenizer.from_pretrained(name)(*texts, padding=True, return_tensors="pt")


def assert_within(tolerance, what, ours, theirs):
    assert ours.shape == theirs.shape
    gap = np.abs(np.asarray(ours) - np.asarray(theirs)).max()
    print(f"\n{what}: {gap:.1e}")
    assert gap < tolerance


@pytest.mark.parametrize("name", [TINY, BASE, MINI])
def test_ids_and_hidden_states_are_those_of_transformers(transformers, name):
    model, tokenizer = from_pretrained(name)
    batch, given = tokenizer.encode_batch(TEXTS, PAIRS), their_batch(transformers, name, TEXTS, PAIRS)
    assert (batch[0].tolist(), batch[1].tolist()) == (given.input_ids.tolist(), given.token_type_ids.tolist())
    pooled, sequence = model(batch)
    expected = transformers.AutoModel.from_pretrained(name)(**given)
    assert_within(1e-4, f"{name} hidden states", sequence, expected.last_hidden_state)
    assert_within(1e-4, f"{name} pooled", pooled, expected.pooler_output)


@pytest.mark.parametrize(("name", "is_normalized"), [(MINI, True), (MULTILINGUAL, False)])
def test_sentence_embeddings_are_the_mean_over_real_tokens(transformers, name, is_normalized):
    model, tokenizer = from_pretrained(name, "embedding")
    given = their_batch(transformers, name, TEXTS)
    states, mask = transformers.AutoModel.from_pretrained(name)(**given)[0], given.attention_mask[..., None]
    means = (states * mask).sum(1) / mask.sum(1)
    expected = means / means.norm(dim=1, keepdim=True) if is_normalized else means
    assert_within(1e-4, f"{name} embeddings", model(tokenizer.encode_batch(TEXTS)), expected)


@pytest.mark.parametrize("name", [TINY, NER])
def test_hard_texts_get_the_same_ids_offsets_words_and_cuts(transformers, name):
    parts = [
        *"aZéÉßİΣς中国한ﬁ½☃😀,.'#$—¿ \t\n\x00\x85\xa0\xad\u0301\u200b\u2028\u3000\ufffd",
        "कि",
        "x" * 101,
    ]
    parts += ["the", "Working", "[MASK]", "[UNK]", "##", " ", " ", " "]
    draw = random.Random(0)
    texts, pairs = (
        ["".join(draw.choices(parts, k=draw.randrange(30))) for _ in range(2000)] for _ in range(2)
    )
    theirs = transformers.AutoTokenizer.from_pretrained(name)(
        texts, pairs, truncation=True, max_length=24, return_offsets_mapping=True
    )
    for row, ours in enumerate(pretrained_tokenizer(name).encode_each(texts, pairs, 24, align=True)):
        expected = (
            theirs.input_ids[row],
            theirs.token_type_ids[row],
            theirs.offset_mapping[row],
            theirs.word_ids(row),
        )
        assert (ours.ids, ours.type_ids, ours.offsets, ours.word_ids) == expected, (texts[row], pairs[row])


def test_sentencepiece_tokens_cover_the_same_characters(transformers):
    texts = [*TEXTS, *PAIRS, "ﬁne 𓀀𓀀x ½ ＡＢＣ", "नमस्ते दुनिया"]  # noqa: RUF001
    theirs = transformers.AutoTokenizer.from_pretrained(MULTILINGUAL)(texts, return_offsets_mapping=True)
    tokenizer = pretrained_tokenizer(MULTILINGUAL)
    for row, ours in enumerate(tokenizer.encode_each(texts, align=True)):
        assert (ours.ids, ours.word_ids) == (theirs.input_ids[row], theirs.word_ids(row))
        for id_, span, expected in zip(ours.ids, ours.offsets, theirs.offset_mapping[row], strict=True):
            # A lone mark for a space covers nothing here, and the next character there.
            assert span == expected or id_ == tokenizer.token_id("▁"), texts[row]


def test_the_entities_are_those_of_transformers(transformers):
    texts = [TEXTS[0], "Wolfgang joined Siemens in Berlin.", "The French team met Ōtani at Fenway Park."]
    model, tokenizer = from_pretrained(NER)
    encodings = tokenizer.encode_each(texts, align=True)
    classes = np.argmax(model(tokenizer.pad(encodings)), -1)
    expected = transformers.pipeline("token-classification", NER)(texts)
    for encoding, row, entities in zip(encodings, classes, expected, strict=True):
        tokens = zip(row, encoding.offsets, encoding.word_ids, strict=False)
        tags = [(model.description.labels[it], *span) for it, span, word in tokens if word is not None]
        assert entities
        assert [tag for tag in tags if tag[0] != "O"] == [
            (it["entity"], it["start"], it["end"]) for it in entities
        ]


@pytest.mark.parametrize("name", [TINY, BASE])
def test_the_masked_words_are_those_of_transformers(transformers, name):
    texts = ["The capital of France is [MASK].", "A [MASK] barks at the café's door all night."]
    model, tokenizer = from_pretrained(name, "masked_lm")
    batch = tokenizer.encode_batch(texts)
    is_masked = batch[0] == tokenizer.token_id("[MASK]")
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(name)(**their_batch(transformers, name, texts))
    ours, expected = np.asarray(model(batch))[is_masked], theirs.logits.numpy()[is_masked]
    assert_within(1e-3, f"{name} masked logits", ours, expected)
    assert np.argsort(-ours)[:, :10].tolist() == np.argsort(-expected)[:, :10].tolist()


@pytest.mark.parametrize(
    ("name", "head", "labels", "kind"),
    [
        (TINY, "classification", ["no", "sí", "maybe"], "AutoModelForSequenceClassification"),
        (TINY, "regression", None, "AutoModelForSequenceClassification"),
        (TINY, "masked_lm", None, "AutoModelForMaskedLM"),
        (NER, "tagging", ["O", "B-X", "I-X"], "AutoModelForTokenClassification"),
    ],
)
def test_transformers_loads_an_export_and_predicts_the_same(transformers, tmp_path, name, head, labels, kind):
    model, tokenizer = from_pretrained(name, head, labels=labels)
    model.weights = jax.tree.map(
        lambda weight: np.asarray(weight) * 0.99, model.weights
    )  # As training would.
    save_pretrained(model, tokenizer, tmp_path)
    theirs, problems = getattr(transformers, kind).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values())
    assert labels in (None, list(theirs.config.id2label.values()))
    batch, given = tokenizer.encode_batch(TEXTS, PAIRS), their_batch(transformers, tmp_path, TEXTS, PAIRS)
    assert batch[0].tolist() == given.input_ids.tolist()
    tolerance = 1e-3 if head == "masked_lm" else 1e-4
    assert_within(tolerance, f"exported {head}", model(batch), theirs(**given).logits.squeeze(-1))


def test_a_pytorch_file_gives_the_same_weights(transformers, tmp_path):
    import torch

    model, tokenizer = from_pretrained(TINY, "pretraining")
    theirs = transformers.AutoModelForPreTraining.from_pretrained(TINY)
    theirs.config.save_pretrained(tmp_path)
    tokenizer.save(tmp_path)
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    loaded, _ = from_pretrained(tmp_path, "pretraining")
    np.testing.assert_equal(*jax.device_get((loaded.named_weights(), model.named_weights())))


def test_a_downloaded_model_loads_offline():
    from_pretrained(MINI)
    program = f"import laminax; print(laminax.models.from_pretrained({MINI!r})[0].description.normalize)"
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "True\n"


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"])
def test_gpt2_gives_the_logits_and_greedy_tokens_of_transformers(transformers, tmp_path, name):
    prompt = "In a café in 東京, Zoë's  robot said:\n"
    model, tokenizer = from_pretrained(name)
    given = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    ids = np.array([tokenizer.encode(prompt)])
    assert (ids.tolist(), tokenizer.eos_id) == (given.input_ids.tolist(), 50256)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name)
    logits = model(ids)
    assert_within(1e-3, f"{name} logits, which reach {abs(logits).max():.0f}", logits, theirs(**given).logits)

    ids = np.array([tokenizer.encode("Alan Turing thought that computers would one day")])
    tokens = autoregressive_sample(model, ids, temperature=0, eos_id=tokenizer.eos_id, max_length=50)
    expected = theirs.generate(given.input_ids.new_tensor(ids), do_sample=False, max_new_tokens=50)
    assert tokens.shape == (1, 50)
    assert tokens.tolist() == expected[:, ids.shape[1] :].tolist()

    save_pretrained(model, tokenizer, tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)(prompt, return_tensors="pt")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(**exported)
    assert_within(1e-3, f"{name} exported", logits, exported.logits)


@pytest.mark.parametrize("name", [TINY, NER])
def test_offsets_are_the_same_round_every_character_that_decomposes(transformers, name):
    characters = (chr(code) for code in range(0x3400))
    texts = [f"☃{it}☃ is" for it in characters if unicodedata.normalize("NFD", it) != it]
    theirs = transformers.AutoTokenizer.from_pretrained(name)(texts, return_offsets_mapping=True)
    ours = pretrained_tokenizer(name).encode_each(texts, align=True)
    rows = zip(texts, ours, theirs.offset_mapping, strict=True)
    assert [text for text, encoding, offsets in rows if encoding.offsets != offsets] == []


def test_a_bert_may_name_the_tokenizer_class_of_xlm_roberta(transformers, tmp_path):
    transformers.AutoConfig.from_pretrained(MULTILINGUAL).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(MULTILINGUAL).save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "XLMRobertaTokenizer"}')
    texts = [*TEXTS, "  two  spaces <mask> ﬁne ½ "]
    batch, given = (
        pretrained_tokenizer(tmp_path).encode_batch(texts),
        their_batch(transformers, tmp_path, texts),
    )
    assert batch[0].tolist() == given.input_ids.tolist()
