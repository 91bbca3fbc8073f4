import pytest

from laminax.data.tables import open_table
from laminax.errors import DataError


def test_values_keep_their_types_and_late_keys_are_columns(save):
    path = save("a.jsonl", '{"Text": "007", "n": 7}\n\n{"Text": 1.5, "n": null, "late": [true]}\n')
    with open_table(path, {"--text": "text"}) as table:
        assert table.columns == ("Text", "n", "late")
        assert [(row.line, row.text("text"), row.cells) for row in table] == [
            (1, "007", {"Text": "007", "n": 7}),
            (3, "1.5", {"Text": 1.5, "n": None, "late": [True]}),
        ]


def test_half_an_emoji_becomes_a_replacement_character_in_text(save, read):
    assert read(save("a.txt", r'{"text": "cut \ud83d"}'), "text") == [("cut \ufffd",)]


REFUSED = {
    "not JSON at character": '{"text": "b",}',
    "is a JSON array": '[{"text": "b"}]',
    'the key "text" appears twice': '{"text": "b", "text": "c"}',
    'no "text". This row has: other': '{"other": "b"}',
    "must hold one text": '{"text": ["b"]}',
    "nested more than": '{"text": "b", "x": ' + "[" * 200 + "]" * 200 + "}",
    "100 deep": '{"text": ' + "[" * 200_000,
    "over the limit": '{"text": "' + "b" * 1_000_001 + '"}',
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_line_is_refused_by_number(save, read, message):
    with pytest.raises(DataError, match=f"a.jsonl, line 2: .*{message}"):
        read(save("a.jsonl", '{"text": "a"}\n' + REFUSED[message]), "text")
