"""`laminax generate`, on runs whose weights are set by hand."""

import numpy as np
import pytest

from laminax import checkpoints, cli, config
from laminax import layers as tl
from laminax.data import train_bpe
from laminax.errors import ConfigError, DataError
from laminax.layers.base import loading
from laminax.pipelines import generation, training, translation
from laminax.shapes import ShapeDtype
from laminax.supervised import train

TOKENS = ShapeDtype((2, 8), np.int32)
TOKENIZER = train_bpe(["x"], 258)  # Padding, the end, and the bytes.


@config.configurable
def Successor():
    """Each byte decides the next; the table has spare ids, and the model has eight positions."""
    return tl.Serial(
        tl.ShiftRight(), tl.Embedding(300, 300, name="next"), tl.PositionalEncoding(8, name="at")
    )


class Lookup(tl.Layer):
    """Translates each token by a table, in place."""

    max_len = 64
    decodes_by_full_passes = True

    def __init__(self):
        super().__init__(n_in=2)
        self.table = tl.Embedding(258, 258, name="table")

    def forward(self, inputs):
        source, target = inputs
        aligned = (source @ np.eye(source.shape[1], target.shape[1], dtype=np.int32)).astype(np.int32)
        return self.table(aligned)


@config.configurable
def Shouter():
    return tl.Serial(tl.Parallel(None, tl.ShiftRight()), Lookup())


def saved_run(folder, bindings, weights, signature):
    store = checkpoints.CheckpointStore(folder)
    store.save(
        checkpoints.Checkpoint(1, weights, {}, {"input_signature": loading.stored_signature(signature)})
    )
    store.wait()
    (folder / "config.gin").write_text(bindings)
    return folder


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    table, cycle = np.zeros((300, 300), np.float32), list("a€b".encode())
    table[cycle, np.roll(cycle, -1)] = table[0, ord("a")] = 50
    table[:, 299] = 99
    weights = {"next/table": table, "at/table": np.zeros((8, 300), np.float32)}
    return saved_run(tmp_path_factory.mktemp("writer"), "train.model = @Successor", weights, TOKENS)


@pytest.fixture(scope="module")
def shouter(tmp_path_factory):
    """A run that translates into capitals, and a slash into a line break."""
    folder, table = tmp_path_factory.mktemp("shouter"), np.eye(258, dtype=np.float32)
    for before, after in zip("abcdefghijklmnopqrstuvwxyz/", "ABCDEFGHIJKLMNOPQRSTUVWXYZ\n", strict=True):
        table[TOKENIZER.encode(before)] = np.eye(258)[TOKENIZER.encode(after)]
    TOKENIZER.save(folder)
    (folder / "source").write_text("not this one\none two three four five\n")
    (folder / "target").write_text("NOT THIS ONE\nONE TWO THREE FOUR SIX\n")
    bindings = f"""
train.model = @Shouter
train.inputs = @parallel_text_inputs
parallel_text_inputs.path = ["{folder}/source", "{folder}/target"]
"""
    return saved_run(folder, bindings, {"lookup_0/table/table": 50 * table}, (TOKENS, TOKENS))


@pytest.fixture
def generate(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit_:
            cli.main(["generate", *map(str, arguments), "--no-tuning"])
        return exit_.value.code, *capsys.readouterr()

    return run


def test_a_run_writes_far_past_its_context(writer, generate):
    assert generate(writer, "--prompt", "ba", "--max-tokens", 200) == (0, "ba" + "€ba" * 40 + "\n", "")


def test_a_character_that_spans_tokens_streams_whole(writer):
    assert list(generation.generate(writer, "b", max_tokens=6)) == ["a", "€", "b", "a"]


def test_a_model_with_no_window_stops_at_its_end_id_and_refuses_to_pass_its_positions(writer):
    run = generation.TextModel.open(writer)
    pretrained = generation.TextModel("pretrained", run.model, run.tokenizer, eos_id=ord("b"))
    assert "".join(generation.generate(pretrained, "ba", max_tokens=6)) == "€"
    with pytest.raises(ConfigError, match="2 tokens and 7 new ones need 9 positions, but the model has 8"):
        generation.generate(pretrained, "ba", max_tokens=7)


def test_a_file_is_translated_line_for_line_in_order(shouter, generate, tmp_path):
    (tmp_path / "in").write_bytes(
        "a line of more than sixteen\r\n\r\n  \r\nno/break é\r\nlast".encode("utf-16")
    )
    assert generate(shouter, "--input", tmp_path / "in", "--output", tmp_path / "out", "--beams", 2)[0] == 0
    assert (tmp_path / "out").read_text("utf-8") == "A LINE OF MORE THAN SIXTEEN\n\n\nNO BREAK é\nLAST\n"


def test_a_translation_that_is_cut_short_is_reported(shouter, generate):
    status, printed, notices = generate(shouter, "--prompt", "ab\nabcdef", "--max-tokens", 4)
    assert (status, printed) == (0, "AB\nABCD\n")
    assert "1 of 2 translations were cut at the most tokens allowed, first line 2" in notices


def test_a_refused_file_leaves_the_input_and_the_old_output_as_they_were(shouter, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    source.write_text("short\n" + "x" * 64)
    output.write_text("old")
    with pytest.raises(DataError, match="Line 2 has 65 tokens, but the model has 64 positions"):
        translation.translate_file(shouter, source, output)
    with pytest.raises(DataError, match="is also the input"):
        translation.translate_file(shouter, source, source)
    assert {it.name: it.read_text() for it in tmp_path.iterdir()} == {
        "in": "short\n" + "x" * 64,
        "out": "old",
    }


def test_bleu_scores_the_held_out_pairs_or_two_files(shouter, tmp_path):
    assert translation.bleu(shouter) == pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)
    (tmp_path / "reference").write_text("NOT THIS ONE\n")
    with pytest.raises(DataError, match=r"has 2 lines but .* has 1"):
        translation.bleu(shouter, [shouter / "source", tmp_path / "reference"])


@pytest.mark.parametrize(
    ("run", "flags", "message"),
    [
        ("writer", ["--top-p", 2], "top_p to be a number above 0 and at most 1, got 2.0"),
        ("writer", ["--temperature", -1], "got -1.0"),
        ("writer", ["--max-tokens", 0], "max_tokens to be a whole number of at least 1, got 0"),
        ("writer", ["--prompt", "a\udcff"], "is not valid Unicode"),
        ("writer", ["--beams", 2], "is a language model, so it cannot use --beams"),
        ("writer", ["--output", "out"], "--output needs --input"),
        ("shouter", ["--prompt", "a", "--top-k", 2], "cannot use --top-k"),
        ("shouter", ["--prompt", "a", "--beams", 0], "n_beams to be a whole number of at least 1, got 0"),
        ("shouter", ["--input", "/no/such/file"], "does not exist"),
        ("shouter", [], "Give it --prompt TEXT or --input FILE"),
        ("tmp_path", [], "is not a run folder"),
    ],
)
def test_bad_flags_get_one_message_and_no_text(request, generate, run, flags, message):
    status, printed, notices = generate(request.getfixturevalue(run), *flags)
    assert (status, printed) == (1, "")
    assert notices.startswith("error: ") and message in notices


@pytest.mark.slow
def test_translate_small_reaches_bleu_35_on_multi30k(shared_data, tmp_path):
    def both_sides(split):
        return [shared_data / "multi30k" / f"{split}.{language}.gz" for language in ("de", "en")]

    training.configure("translate_small", both_sides("train"))
    train(tmp_path)
    assert translation.bleu(tmp_path, both_sides("test_2016_flickr")) >= 35
