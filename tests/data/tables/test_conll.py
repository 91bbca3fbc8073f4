import pytest

from laminax.data.tables import read_conll
from laminax.data.tables.labels import read_tags
from laminax.data.tables.reading import table_format
from laminax.errors import DataError

SENTENCES = [(("#", "1", "Oslo"), ("O", "O", "B-LOC")), (("#rain", '"', "#"), ("O", "O", "O"))]
CLEAN = '#\tO\n1\tO\nOslo\tB-LOC\n\n#rain\tO\n"\tO\n#\tO\n'
SAME_SENTENCES = {
    "clean": CLEAN,
    "spaces": CLEAN.replace("\t", "  "),
    "lone tab": CLEAN.replace("\n\n", "\n\t\n\n"),
    "trailing tabs": CLEAN.replace("\n", "\t\r\n"),
    "four columns": "-DOCSTART- -X- -X- O\n\n" + CLEAN.replace("\t", " NN B-NP "),
    "comments": "# newdoc\n# id = 1\n" + CLEAN.replace("\t", " ").replace("\n\n", "\n\n# text = #rain\n"),
    "numbered": '# id = 1\n1\t#\tO\n2\t1\tO\n3\tOslo\tB-LOC\n\n1\t#rain\tO\n2\t"\tO\n3\t#\tO',
}


@pytest.mark.parametrize("name", SAME_SENTENCES)
def test_each_dialect_gives_the_same_sentences(save, name):
    path = save("train.txt", SAME_SENTENCES[name])
    assert table_format(path) == "conll"
    assert [(sentence.words, sentence.tags) for sentence in read_conll(path)] == SENTENCES


def test_a_table_of_tags_with_a_header_is_not_conll(save):
    assert table_format(save("a.tsv", "text\tlabel\n" + "a\tO\n" * 50)) == "tsv"


def test_as_a_table_each_sentence_is_a_row(save, read):
    assert read(save("a.conll", "in O\nOslo B-LOC\n")) == [
        {"text": "in Oslo", "words": ["in", "Oslo"], "tags": ["O", "B-LOC"]}
    ]
    assert read(save("b.conll", "in\nOslo\n")) == [{"text": "in Oslo", "words": ["in", "Oslo"]}]


@pytest.mark.parametrize(
    "content, message",
    [
        ("a O\nb O\nc\n", "line 3: other lines have 2 columns but this has 1"),
        ("a O\n\n#b\nc O\n", "line 3: other lines have 2"),
        ("a\nb\n", "line 1: the words have no tags"),
        ("1\tDogs\tdog\tNOUN\t_\n", "CoNLL-U"),
        ("a B-LOC\nb b-loc\n", 'line 2: "b-loc" differs only in case from "B-LOC" on line 1'),
        (("a" * 998 + " O\n") * 1001, "line 1: the sentence is over the limit"),
    ],
    ids=range(6),
)
def test_what_is_ambiguous_is_refused(save, content, message):
    with pytest.raises(DataError, match=message):
        read_tags(read_conll(save("a.conll", content)))


def test_evaluation_tags_use_the_names_of_training(save):
    path = save("dev.conll", "a O\nb B-LOC\n\nc B-PER\n")
    _, targets = read_tags(read_conll(path), names=["O", "B-PER", "I-PER", "B-LOC"])
    assert [each.tolist() for each in targets] == [[0, 3], [1]]
    with pytest.raises(DataError, match='line 4: training never saw the label "B-PER"'):
        read_tags(read_conll(path), names=["O", "B-LOC"])


@pytest.mark.parametrize("name, n_sentences", [("train", 3394), ("dev", 1009)])
def test_wnut17_reads_exactly(shared_data, name, n_sentences):
    path = shared_data / "wnut17" / f"{name}.conll"
    sentences = list(read_conll(path))
    lines = [f"{word}\t{tag}" for s in sentences for word, tag in zip(s.words, s.tags, strict=True)]
    assert len(sentences) == n_sentences
    assert lines == [line for line in path.read_text("utf-8").split("\n") if line not in ("", "\t")]


TAGGED = [(("Ann", "left", "Oslo"), ("B-PER", "O", "B-LOC")), (("It", "is", "7"), ("O", "O", "O"))]


@pytest.mark.parametrize(
    "header, line",
    [
        ("", "{tag} {word}"),
        ("", "{tag} {word} NN"),
        ("", "{n} {tag} {word}"),
        ("", "s{sentence} {word} {tag}"),
        ("", "doc7 s{sentence} {n} {word} NN {tag}"),
        ("", "{sentence}-{n} {word} {tag}"),
        ("", "{word} {tag} 0.9{n}"),
        ("", "{word} NN {tag} _"),
        ("word tag", "{word} {tag}"),
        ("Label Token", "{tag} {word}"),
        ("sentence_id words labels", "{sentence} {word} {tag}"),
        ("O -DOCSTART-", "{tag} {word}"),
    ],
)
@pytest.mark.parametrize("separator", " \t")
def test_the_word_and_the_tag_are_found_in_any_column(save, header, line, separator):
    lines = [header]
    for sentence, (words, tags) in enumerate(TAGGED):
        pairs = enumerate(zip(words, tags, strict=True), 1)
        lines += [*(line.format(sentence=sentence, n=n, word=word, tag=tag) for n, (word, tag) in pairs), ""]
    path = save("a.conll", "\n".join(lines).replace(" ", separator))
    assert [(sentence.words, sentence.tags) for sentence in read_conll(path)] == TAGGED


def test_tags_before_words_are_conll_in_a_text_file_but_labelled_sentences_are_not(save):
    assert table_format(save("a.txt", "B-PER\tAnn\nO\twon\n")) == "conll"
    assert table_format(save("b.tsv", "O\ta fine film\nO\ttoo long\n")) == "tsv"


def test_a_first_word_that_spells_a_columns_name_is_a_word(save):
    assert next(read_conll(save("a.conll", "Label O\nthis O\n"))).words == ("Label", "this")
    assert next(read_conll(save("b.conll", "Tag NN\nteam NN\n"))).words == ("Tag", "team")


def test_other_tags_before_their_words_are_refused(save):
    path = save("a.conll", "".join(f"{['NOUN', 'VERB', 'ADJ'][n % 3]} word{n}\n" for n in range(30)))
    with pytest.raises(DataError, match=r"30 different tags .* only 3 different words .* another order"):
        next(read_conll(path))
