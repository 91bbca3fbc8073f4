"""A program written against a release keeps working in every later one."""

import json

import pytest

from tests.promises import interface

RELEASED = json.loads(interface.RECORD.read_text())


def test_every_released_name_still_takes_what_it_took_and_every_new_one_is_recorded():
    now = interface.current()
    assert interface.breaks(RELEASED, now) == []
    recorded = RELEASED | json.loads(interface.UNRELEASED.read_text())
    assert now == recorded, "Record the additions with: python -m tests.promises.interface"


@pytest.mark.parametrize(
    ("parameters", "problem"),
    [
        (["x", "rate=0.1", "mode=None", "*", "name=None", "seed=0"], None),
        (["x=1", "rate=0.1", "name=None", "**kwargs"], None),
        (["x", "rate=0.1"], "name is gone"),
        (["x", "rate=0.2", "*", "name=None"], "the default of rate was 0.1, and is 0.2"),
        (["x", "rate", "*", "name=None"], "the default of rate was 0.1, and is gone"),
        (["x", "rate=0.1", "*", "name=None", "seed"], "seed is new, and has no default"),
        (["x", "*", "rate=0.1", "name=None"], "the positions were ['x', 'rate'], and are ['x']"),
        (
            ["x", "mode=None", "rate=0.1", "*", "name=None"],
            "the positions were ['x', 'rate'], and are ['x', 'mode', 'rate']",
        ),
    ],
)
def test_only_an_incompatible_change_of_parameters_is_a_break(parameters, problem):
    found = interface.breaks({"f": ["x", "rate=0.1", "*", "name=None"]}, {"f": parameters})
    assert found == ([f"f: {problem}"] if problem else [])


def test_a_removal_or_a_change_of_kind_is_a_break_and_an_addition_is_not():
    found = interface.breaks({"a": "module", "b": "attribute"}, {"b": [], "c": "module"})
    assert found == ["a is gone", "b was attribute, and is []"]
