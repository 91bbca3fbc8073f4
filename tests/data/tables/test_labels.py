import numpy as np
import pytest

from laminax.data.tables import Row
from laminax.data.tables.labels import read_labels
from laminax.errors import DataError


def labels(values, **options):
    return read_labels(
        [Row("a.csv", line, {"y": value}) for line, value in enumerate(values, 2)], "y", **options
    )


@pytest.mark.parametrize(
    "values, names, targets",
    [
        (["Pos", " neg ", "Pos", "NA"], ("NA", "Pos", "neg"), [1, 2, 1, 0]),
        (["10", "2", "-1", "2.0", 10], ("-1", "2", "10"), [2, 1, 0, 1, 2]),
        (["007", "7", "07"], ("007", "07", "7"), [0, 2, 1]),
        ([True, False], ("false", "true"), [1, 0]),
        (["caf\u00e9", "cafe\u0301", "tea"], ("caf\u00e9", "tea"), [0, 0, 1]),
        ([*range(77)] * 2, tuple(map(str, range(77))), [*range(77)] * 2),
    ],
)
def test_classes_keep_their_first_spelling(values, names, targets):
    found = labels(values)
    assert (found.task, found.names, found.targets.tolist()) == ("classification", names, targets)


@pytest.mark.parametrize(
    "values, numbers",
    [
        (["4.5", "3", "-1e-1", "3.800"], [4.5, 3, -0.1, 3.8]),
        (
            ["4,5", "1,234", "1.234", "1.234,5", "1\u00a0234,5", "\u22122"],
            [4.5, 1.234, 1234, 1234.5, 1234.5, -2],
        ),
        (["4.5", "1,234", "1,234.5"], [4.5, 1234, 1234.5]),
        (["3.800", "1.250"], [3.8, 1.25]),
        ([1.234, "4,5"], [1.234, 4.5]),
        ([*range(1900, 1930)], [*range(1900, 1930)]),
    ],
)
def test_numbers_are_read_under_the_columns_decimal_mark(values, numbers):
    found = labels(values)
    assert found.task == "regression"
    np.testing.assert_array_equal(found.targets, np.float32(numbers), strict=True)


def test_either_task_can_be_forced():
    assert labels(["1", "5"], task="regression").targets.tolist() == [1.0, 5.0]
    assert labels(["1.1", "1.2", "n/a"], task="classification").names == ("1.1", "1.2", "n/a")


def test_evaluation_labels_use_the_names_of_training():
    assert labels(["0.5", "0.5"], names=["1.5", "0.5"]).targets.tolist() == [1, 1]
    with pytest.raises(DataError, match=r'a\.csv, line 3: training never saw the label "POS".*mean "pos"'):
        labels(["neg", "POS"], names=["neg", "pos"])
    with pytest.raises(DataError, match=r'label "POS".* Nor did it see: NEG, meh'):
        labels(["POS", "NEG", "meh"], names=["neg", "pos"])


@pytest.mark.parametrize(
    "values, message",
    [
        (["a", " ", "b"], 'a.csv, line 3: "y" is empty'),
        (["", "a", "#N/A", "b", ""], "line 2: .* Other lines with no label: 4, 6"),
        (
            ["pos", "neg", "Pos", "NEG", "POS", "meh", "Pos "],
            r'only in case.*\n  "pos" .line 2., "Pos" .line 4., "POS" .line 6.\n'
            r'  "neg" .line 3., "NEG" .line 5.$',
        ),
        ([1, None], 'line 3: "y" is empty'),
        (["a", "#N/A"], 'line 3: "y" is #N/A'),
        (["pos", "neg", "Pos"], 'line 4: "Pos" differs only in case from "pos" on line 2'),
        (["pos", "neg", "pos."], 'line 4: "pos." differs only in how it is typed'),
        (["1.5", "2.5", "NaN"], 'line 4: "y" is "NaN", not a number'),
        ([float("nan"), 1.25], 'line 2: "y" is "NaN", not a number'),
        (["0", "1", "n/a"], "line 4: .* looks like a missing label"),
        (["1,234", "2"], 'line 2: "1,234" could be 1.234 or 1234'),
        (["0.5", "1e39"], "line 3: 1e39 is too large"),
        (["a", ["a", "b"]], "line 3: .* must hold one text"),
        (["a", "a"], "at least two labels"),
        ([], "no rows"),
    ],
)
def test_doubtful_labels_are_refused_with_their_line(values, message):
    with pytest.raises(DataError, match=message):
        labels(values)


@pytest.mark.parametrize(
    "values, numbers",
    [
        (["7.1%", "100%", "-2%"], [0.071, 1, -0.02]),
        (["7,5 %", "1,250\u00a0%"], [0.075, 0.0125]),
        (["$1,200.50", "-$3", "($4.25)"], [1200.5, -3, -4.25]),
        (["1.200,50 €", "3 €"], [1200.5, 3]),
        (["EUR 12.5", "EUR 3"], [12.5, 3]),
        (["2.5kg", "3 kg"], [2.5, 3]),
        (["(3.75)", "1.5-", "2"], [-3.75, -1.5, 2]),
    ],
)
def test_numbers_with_a_unit_are_classes_only_with_a_warning(values, numbers, caplog):
    np.testing.assert_allclose(labels(values, task="regression").targets, numbers, rtol=1e-6)
    assert labels(values, task="classification").task == "classification" and not caplog.text
    assert labels(values).task == "classification"
    assert "look like numbers" in caplog.text and "--task regression" in caplog.text


@pytest.mark.parametrize("values", [["1 star", "2 stars", "3 stars"], ["50%", "good", "bad"], ["A1", "B2"]])
def test_classes_that_hold_a_number_get_no_warning(values, caplog):
    assert labels(values).names == tuple(sorted(values)) and not caplog.text


@pytest.mark.parametrize("values", [["5%", "0.3"], ["$5", "5 €"], ["2 kg", "500 g"]])
def test_numbers_in_different_units_are_refused(values):
    with pytest.raises(DataError, match=r"line 3: .* has another unit than .* on line 2"):
        labels(values, task="regression")
