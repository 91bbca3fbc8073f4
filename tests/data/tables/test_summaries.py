import pytest

from laminax.data.tables import Row
from laminax.data.tables.summaries import refuse_summaries
from laminax.errors import DataError

COLUMNS = ["ID", "Review", "Mood", "Stars", "Price"]
# The stars add up to 60 and the prices to 210, so their means are 3 and 10.5.
BODY = [
    f"{n:03};nice one;{['sad', 'glad'][n % 2]};{[1, 2, 4, 5][n % 4]};{n + 0.25 * (-1) ** n}"
    for n in range(1, 21)
]


def check(ending, label, columns=COLUMNS):
    """The ending starts on line 22."""
    cells = [dict(zip(COLUMNS, line.split(";"), strict=True)) for line in [*BODY, *ending.split("\n")]]
    rows = [Row("a.csv", line, {name: it[name] for name in columns}) for line, it in enumerate(cells, 2)]
    refuse_summaries(rows, ["review"], label)


@pytest.mark.parametrize("label", ["mood", "stars", "price"])
@pytest.mark.parametrize(
    "ending",
    [
        ";Total;20;60;210",
        "Total;;;55;200",
        "Average;;;3,10;10,5",
        ";Average;;3;10.5",
        "Max;;;5;20.25",
        "Total;20 reviews;10 glad;60;210",
        "Total;all of the reviews;20;55;200",
        "Average rating:;;;#DIV/0!;",
        ";;;55;200",
        ";Итого;20;55;200",
        "Total;;;60;210\nAverage;;;3;10.5\nExported on the first of May;;;;",
    ],
)
def test_a_summary_is_refused_with_its_line(ending, label):
    rest = r", and what follows it \(lines 23, 24\)" * ("\n" in ending)
    with pytest.raises(DataError, match=rf"a.csv, line 22: .* of the rows above. Delete it{rest}\.$"):
        check(ending, label)


@pytest.mark.parametrize(
    "ending, label",
    [
        (";Total;;;", "Mood"),
        (";Count;20;;", "Mood"),
        (";glad;10;;\n;sad;10;;", "Mood"),
        (";Average;;3,10;", "Stars"),
        (";Total stars;;55;", "Stars"),
        (";Yhteensä;;60;", "Stars"),
        (";Mean;;;10.5\n;Max;;;20.25", "Price"),
    ],
)
def test_a_summary_is_found_with_no_other_columns_to_go_by(ending, label):
    with pytest.raises(DataError, match="line 22"):
        check(ending, label, ["Review", label])


@pytest.mark.parametrize("label", ["Mood", "Stars", "Price"])
@pytest.mark.parametrize(
    "ending",
    [
        "021;Average;glad;4;7.5",
        "021;Average;neutral;3;11",
        "021;Total;sad;1;3",
        "021;Total waste of money;cross;0;30",
        "021;so so;Average;3.5;999",
        "021;;cross;3;21",
        "021;10/10;glad;5;2",
        "021;5 stars;glad;5;2",
        ";added later;glad;5;2",
        "Total;a fine place to fill up;glad;5;2",
        "021;;odd;3.5;999\n022;nice one;glad;5;2",
        "021;no label yet;;;",
    ],
)
def test_sound_rows_pass(ending, label):
    check(ending, label)
    check(ending, label, ["Review", label])


def test_an_empty_column_of_texts_is_not_taken_for_summaries():
    rows = [Row("a.csv", line, {"text": "", "y": y}) for line, y in enumerate(["1.5", "2", "90", "4"], 2)]
    with pytest.raises(DataError, match=r'Every "text" in a\.csv is empty'):
        refuse_summaries(rows, ["text"], "y")
