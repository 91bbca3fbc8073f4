"""Feeds damaged tables, vocabularies and images to their readers, with caps on memory and time.

Run it as `python -m tests.data.fuzz FOLDER ROUNDS READERS`. It fails on anything but a result or a DataError.
"""

import base64
import gc
import gzip
import importlib
import io
import json
import random
import struct
import sys
import zipfile
from functools import partial
from pathlib import Path

from laminax import data
from laminax.data.images import read_idx
from laminax.data.tables import open_table, read_conll, write_table
from laminax.data.tables.labels import read_labels, read_tags
from laminax.data.tables.reading import table_format
from laminax.errors import DataError, LaminaxError
from tests.fuzzing import assert_refused, cap_memory, gzip_bomb, outcome, zip_of

TABLES = {
    "a.csv": 'sep=;\nTitle\n\nid;text;label\n1;"café; ""a""\nb";4,5\n2;=A1;1.234\n',
    "a.tsv": 'text\tlabel\n"Hi," he said\tpos\n"a\tb"\tneg\n',
    "a.jsonl": '{"text": "caf\\u00e9", "label": 1, "x": [{"y": null}]}\n{"text": "b", "label": 2.5e0}\n',
    "a.conll": "-DOCSTART-\tO\n\n# id = 1\n#\tO\nOslo\tB-LOC\n\t\nwon\tO\n",
    "a.txt": "text\tlabel\ncafé\t0\nthé\t1\n",
}
TEXT = "The cats sat_on 猫"
JSON_VALUES = [None, True, -1, 0, 7, 10**9, 2**32 - 2, 0.5, "", "#" * 9, "\ud83d", "/////wAAAAA=", [], {}]
PIECES = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"',;#[]{}<>\\-.e9\xff\xc3\x81"),
    b"\xff\xfe",
    b"\\ud83d",
    b"9" * 5000,
]


def mutate(content, rng):
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randint(0, len(content)), rng.randint(0, 8)
        insert = rng.choice(
            [b"", rng.choice(PIECES), rng.choice(PIECES), rng.randbytes(1), content[at : at + 20] * 2]
        )
        content = content[:at] + insert + content[at + length * rng.randint(0, 1) :]
    return content


def damaged_text(text, rng):
    content = mutate(text.encode(rng.choice(["utf-8"] * 4 + ["utf-16", "utf-16-be", "cp1252"])), rng)
    return rng.choice(
        [content] * 8 + [gzip.compress(content, mtime=0), mutate(gzip.compress(content, mtime=0), rng)]
    )


def damaged_workbook(members, rng):
    victim = rng.choice([*members, None, *["xl/worksheets/sheet1.xml"] * 8])
    return (
        zip_of(members | {victim: mutate(members[victim], rng)}) if victim else mutate(zip_of(members), rng)
    )


def damaged_json(text, rng):
    """Mostly sound JSON with one value changed, which gets past the parser."""
    if rng.random() < 0.2:
        return damaged_text(text, rng)

    def places(part):
        for key in part if isinstance(part, dict) else range(len(part)) if isinstance(part, list) else ():
            yield part, key
            yield from places(part[key])

    part, key = rng.choice(list(places(whole := json.loads(text))))
    part[key] = rng.choice(JSON_VALUES)
    return json.dumps(whole).encode()


def fuzz(rounds, path, damaged, read):
    rng = random.Random(f"{path.name} {rounds}")
    found = [outcome(path, damaged(rng), partial(read, path)) for _ in range(rounds)]
    refusals = [it for it in found if isinstance(it, LaminaxError)]
    assert all(type(it) is DataError and not isinstance(it.__cause__, MemoryError) for it in refusals)
    assert 0 < len(refusals) < rounds, f"{path.name}: {len(refusals)} of {rounds}, as in {refusals[:1]}"
    print(path.name, flush=True)


def use_table(path):
    with open_table(path, ["text"]) as table, write_table(path.with_name("out.csv"), table.columns) as writer:
        for row in (rows := list(table)):
            row.text("text").encode()
            writer.write(row.cells)
    return read_tags(read_conll(path)) if table_format(path) == "conll" else read_labels(rows, "label")


def tables(folder, rounds):
    cap_memory()
    for name, text in TABLES.items():
        fuzz(rounds, path := folder / name, partial(damaged_text, text), use_table)
        start = text.encode() * 2 if name != "a.csv" else text.encode()
        assert_refused(path, gzip_bomb(start, b"a"), partial(use_table, path), "over the limit")
    assert_refused(
        path := folder / "a.conll", gzip_bomb(b"", b"word O\n"), partial(use_table, path), "over the limit"
    )


def workbooks(folder, rounds):
    book, file = importlib.import_module("openpyxl").Workbook(), io.BytesIO()
    for row in [["text", "label"], ["a", 1], ["b", 2]]:
        book.active.append(row)
    book.save(file)
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    cap_memory()
    fuzz(rounds // 5, path := folder / "a.xlsx", partial(damaged_workbook, members), use_table)
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
    laughs = f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]><worksheet>&e10;</worksheet>'
    for content, message in [
        (gzip_bomb(zip_of(members), b"\0"), "over the limit"),
        (zip_of(members, zipfile.ZIP_BZIP2), "other than deflate"),
        (zip_of(members | {"xl/worksheets/sheet1.xml": laughs}), "amplification"),
    ]:
        assert_refused(path, content, partial(use_table, path), message)
    while gc.collect():  # Python 3.12.1 crashes if an XML parser is still to be freed at exit (gh-111784).
        pass


def use_vocabulary(vocab_type, path):
    data.vocabularies._load.cache_clear()  # Two files in one tick of the clock can look the same.
    options = {"vocab_type": vocab_type, "vocab_file": path}
    data.detokenize(range(data.vocab_size(**options)), **options).encode()
    return data.detokenize(next(data.tokenize([TEXT], **options)), **options)


def use_tokenizer(path):
    tokenizer = data.Tokenizer.from_folder(path.parent)
    return tokenizer.decode(range(min(tokenizer.vocab_size, 20))), tokenizer.encode(TEXT)


def definitions():
    """One tokenizer.json for each kind of model, which between them have each kind of component."""
    pieces = ["[UNK]", "c", "a", "t", "ca", "cat", "##s"]
    vocab = {piece: id_ for id_, piece in enumerate(pieces)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    table = base64.b64encode(struct.pack("<I", 1024) + bytes(1025)).decode()
    word_piece = {"vocab": vocab, "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    yield {
        "added_tokens": [{"id": 0, "content": "[UNK]", "special": True} | flags],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", "max_input_chars_per_word": 100} | word_piece,
        "post_processor": {"type": "BertProcessing", "sep": ["a", 2], "cls": ["c", 1]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }
    merges = {"merges": [["c", "a"], ["ca", "t"]], "continuing_subword_prefix": None}
    learnt = json.loads(data.train_bpe(["cat"], 258).definition)["model"]["vocab"]
    yield {
        "pre_tokenizer": byte_level,
        "model": {"type": "BPE", "vocab": learnt | {"ca": 258, "cat": 259}} | merges,
        "decoder": byte_level,
    }
    yield {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": table},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in pieces]},
        "decoder": {"type": "Strip", "content": "a", "start": 0, "stop": 0},
    }


def vocabularies(folder, rounds):
    recorded = json.loads(Path(__file__).with_name("recorded_trax.json").read_text("utf-8"))["vocabularies"]
    cap_memory()
    escapes = "".join(f"'{piece}'\n" for piece in [*"Thecatsonu_\\;0123456789", "\\55357;"])
    bert = recorded["bert"].encode("cp1252", "ignore").decode("cp1252")
    for kind, text in [("subword", escapes), ("bert", bert), ("bert-lowercase", bert)]:
        fuzz(rounds, path := folder / kind, partial(damaged_text, text), partial(use_vocabulary, kind))
        assert_refused(path, gzip_bomb(b"", b"'a'\n"), partial(use_vocabulary, kind, path), "unpacks to")
        assert_refused(path, b"a\n" * 2**23, partial(use_vocabulary, kind, path), "not a vocabulary")
    path = folder / "tokenizer.json"
    for definition in definitions():
        fuzz(rounds, path, partial(damaged_json, json.dumps({"version": "1.0"} | definition)), use_tokenizer)
    assert_refused(path, gzip_bomb(b"{", b" "), partial(use_tokenizer, path), "unpacks to")
    assert_refused(path, b"[" * 10**6, partial(use_tokenizer, path), "recursion")


def sentence_pieces(folder, rounds):
    model = io.BytesIO()
    importlib.import_module("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT, "a café is open"]),
        model_writer=model,
        vocab_size=24,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    cap_memory()
    fuzz(rounds, folder / "spm", partial(mutate, model.getvalue()), partial(use_vocabulary, "sentencepiece"))


def images(folder, rounds):
    cap_memory()
    sound = struct.pack(">HBB2I", 0, 8, 2, 3, 4) + bytes(12)
    fuzz(rounds, path := folder / "idx", partial(mutate, sound), read_idx)
    for content, message in [
        (gzip_bomb(sound, b"\0"), "unpacks to"),
        (struct.pack(">HBB4I", 0, 8, 4, 0, *[2**32 - 1] * 3), "is damaged"),
        (struct.pack(">HBB", 0, 8, 200) + bytes(800), "is damaged"),
    ]:
        assert_refused(path, content, partial(read_idx, path), message)


if __name__ == "__main__":
    for readers in sys.argv[3:]:
        globals()[readers](Path(sys.argv[1]), int(sys.argv[2]))
