import gzip
import random
import subprocess
import sys
import tracemalloc

import pytest

from laminax.data.text_files import open_text
from laminax.errors import ConfigError, DataError

TEXT = "café „groß“ 5 €\nsecond line\n\nlast"
FILLER = b"plain ascii line\n" * 40_000


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "a.txt").write_bytes(content)
        with open_text(tmp_path / "a.txt", **options) as file:
            return file.read()

    return read


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_encoding_and_line_end_reads_as_the_clean_file(read, encoding):
    for line_end in ["\n", "\r\n", "\r"]:
        content = TEXT.replace("\n", line_end).encode(encoding)
        assert read(content) == read(gzip.compress(content)) == TEXT


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["一个很好的电影，我非常喜欢\n" * 3, "очень хороший фильм\n" * 3])  # noqa: RUF001
def test_unmarked_utf16_needs_no_latin_letters(read, text, encoding):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("text", ["id,text\n1,café\0\n", "id,text\n12,café\0\n"])
def test_a_stray_zero_does_not_make_a_file_utf16(read, text):
    assert read(text.encode()) == read(text.encode("cp1252")) == text


def test_an_empty_file_is_empty_text(read):
    assert read(b"") == read(b"\xef\xbb\xbf") == read(gzip.compress(b"")) == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_characters_and_line_ends_survive_chunk_boundaries(read, encoding):
    assert read(("€😀\r\n" * 100_000).encode(encoding)) == "€😀\n" * 100_000


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(read, encoding):
    assert read(FILLER + "café".encode(encoding)) == FILLER.decode() + "café"


@pytest.mark.parametrize("first, second", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
@pytest.mark.parametrize("filler, line", [(b"", 2), (FILLER, 40_002)], ids=["near", "far"])
def test_mixed_encodings_are_refused_with_the_line(read, first, second, filler, line):
    windows_line = 1 if first == "cp1252" else line
    with pytest.raises(DataError, match=rf"a\.txt, line {windows_line}: .*UTF-8.*--encoding"):
        read("café\n".encode(first) + filler + "thé\n".encode(second))


LEGACY_TEXTS = {
    "cp1252 mac_roman cp850": "Un café très agréable, à côté de l'église. Nous y étions déjà l'été dernier.",
    "cp1250 iso8859_2 cp852": "Świetny film, który można oglądać wiele razy. Aktorzy są naprawdę znakomici.",
    "cp1254": "Çok güzel bir filmdi, oyuncular başarılıydı ve müziği de çok beğendim.",  # noqa: RUF001
    "cp1257": "Labai geras filmas, kurį žiūrėjau su šeima. Aktoriai vaidino nuoširdžiai ir įtikinamai.",
    "cp1251 koi8_r cp866 iso8859_5": "Очень хороший фильм, который можно смотреть всей семьёй.",
    "koi8_u": "Дуже гарний фільм, який можна дивитися всією родиною.",
    "cp1253 iso8859_7": "Πολύ καλή ταινία, την είδαμε όλοι μαζί χθες το βράδυ.",
    "cp1255": "סרט טוב מאוד שאפשר לראות עם כל המשפחה",
    "cp1256": "فيلم جميل يمكن مشاهدته مع كل أفراد العائلة",
    "cp874": "ภาพยนตร์เรื่องนี้สนุกมาก ดูได้ทั้งครอบครัว",
    "cp932 euc_jp iso2022_jp": "家族全員で楽しめる、素晴らしい作品だと思います。",
    "cp949": "가족 모두가 함께 즐길 수 있는 정말 좋은 영화입니다.",
    "gbk": "这是一部适合全家人一起观看的好电影。",
    "big5": "這是一部適合全家人一起觀看的好電影。",
}


@pytest.mark.parametrize("before", [b"", FILLER * 2], ids=["at once", "late"])
@pytest.mark.parametrize(
    "encoding, text",
    [(it, text) for names, text in LEGACY_TEXTS.items() for it in names.split()],
    ids=lambda it: it if it.isascii() else "",
)
def test_legacy_encodings_are_detected(read, encoding, text, before):
    table = "text,label\n" + f"{text},pos\n" * 3
    assert read(before + table.encode(encoding)) == before.decode() + table


@pytest.mark.parametrize("text", ["とてもおもしろかったです", "アクションコメディーシリーズ"])
def test_shift_jis_is_detected_from_kana_alone(read, text):
    assert read(f"{text}\n".encode("cp932")) == f"{text}\n"


def test_a_few_foreign_words_among_english_are_not_read_as_accents(read):
    english = "This is one of the films that we liked the most in the last year. " * 200
    with pytest.raises(DataError, match=r"too little text to tell its encoding.*--encoding"):
        read((english + "ありがとう、ありがとう\n").encode("euc_jp"))


def test_a_legacy_encoding_is_named_once(read, caplog):
    caplog.set_level("INFO", "laminax")
    for _ in range(2):
        read("очень хороший фильм\n".encode("cp1251"))
    assert caplog.text.count("is read as cp1251. If that is wrong, give --encoding") == 1


@pytest.mark.parametrize("gap", [b"", FILLER * 3], ids=["in the sample", "past it"])
def test_some_utf8_in_a_windows_file_is_refused_with_the_line(read, gap):
    line = 10 + gap.count(b"\n")
    with pytest.raises(DataError, match=f"line {line}: the file mixes UTF-8"):
        read("Grüße aus Köln\n".encode("cp1252") * 9 + gap + "thé\n".encode())


def test_one_damaged_byte_does_not_turn_utf8_into_another_encoding(read):
    with pytest.raises(DataError, match="line 4: the file is UTF-8 up to here"):
        read("очень хороший фильм\n".encode() * 3 + b"\xd0\n" + "фильм\n".encode())


@pytest.mark.parametrize(
    "word", ["£5", "½", "naïve", "señor", "così", "på", "São", "œuvre", "Ærø", "10°", "µm", "•"]
)
def test_a_lone_accent_in_english_is_windows_1252(read, word):
    for text in ["text,label\n" + "good film,1\n" * 20 + f"{word},0\n", word]:
        assert read(text.encode("cp1252")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("text", ["thé\n\x1a", "\x1b[1mcafé\x1b[0m \x1b[2mthé\x1b[0m\n", "a\x1fcafé\x01\n"])
def test_stray_control_characters_do_not_make_a_file_binary(read, text, encoding):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["cp850", "iso8859-5", "cp500", "utf-16-be", "utf-8"])
def test_a_given_encoding_is_obeyed(read, encoding):
    assert read("§ 1\n".encode(encoding), encoding=encoding) == "§ 1\n"


def test_a_given_encoding_must_exist_and_fit(read):
    for unknown in ["klingon", "hex"]:
        with pytest.raises(ConfigError, match=f"{unknown}.*--encoding"):
            read(b"abc", encoding=unknown)
    with pytest.raises(DataError, match=r"line 2: the file is UTF-8 up to here.*--encoding"):
        read("tea\nthé\n".encode("cp1252"), encoding="utf-8")


def test_the_detectors_are_not_imported_with_the_package():
    code = "import sys, laminax.data; print({'chardet', 'clevercsv'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "content, message",
    [
        (random.Random(0).randbytes(5000), "binary"),
        (b"PK\x03\x04abc", "zip archive"),
        (b"one line of plain text\n" * 9 + "two".encode("utf-16-le"), "line 10: zero bytes"),
        (gzip.compress(FILLER)[:-20], "damaged gzip"),
        (gzip.compress(b"abc")[:-8] + bytes(8), "damaged gzip"),
        ("é and €".encode()[:-1], "UTF-8 up to here"),
    ],
    ids=["random", "zip", "appended utf-16", "cut gzip", "checksum", "cut character"],
)
def test_what_is_not_text_is_refused(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


@pytest.mark.parametrize("name, message", [("absent.txt", "does not exist"), (".", "is a folder")])
def test_a_path_that_is_no_file_is_refused(tmp_path, name, message):
    with pytest.raises(DataError, match=message), open_text(tmp_path / name):
        pass


def test_memory_stays_far_below_the_size_of_the_text(tmp_path):
    (tmp_path / "big.gz").write_bytes(gzip.compress(b"x" * 9999 + b"\n") * 2000)
    tracemalloc.start()
    with open_text(tmp_path / "big.gz") as file:
        assert sum(map(len, file)) == 20_000_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000
