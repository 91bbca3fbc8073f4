import numpy as np
import pytest

from laminax import layers as tl
from laminax.errors import ConfigError, LayerError
from laminax.layers.assertions import AssertFunction, AssertShape, assert_shape
from laminax.shapes import ShapeDtype


def check(spec, shapes, **options):
    arrays = tuple(np.zeros(shape) for shape in shapes)
    return AssertShape(spec, **options)(arrays if len(arrays) > 1 else arrays[0])


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("ab,bc", [(2, 3), (3, 4)]),
        ("23", [(2, 3)]),
        ("aA", [(2, 3)]),
        ("a...b,...", [(2, 5, 6, 3), (5, 6)]),
        ("a...b,", [(2, 3), ()]),
    ],
)
def test_shapes_that_fit_pass_through(spec, shapes):
    outputs = check(spec, shapes)
    assert [it.shape for it in (outputs if len(shapes) > 1 else [outputs])] == shapes


@pytest.mark.parametrize(
    ("spec", "shapes", "reason"),
    [
        ("ab,bc", [(2, 3), (4, 4)], r'input 1 of shape "bc", got \[4, 4\]: "b" is 4 here, and was 3 before'),
        ("aa", [(2, 3)], '"a" is 3 here'),
        ("23", [(2, 4)], "4 in place of 3"),
        ("ab", [(2, 3, 4)], "3 axes, not 2"),
        ("a...b", [(2,)], "1 axes, not 2 or more"),
        ("...a,...a", [(5, 2), (5, 1, 2)], r"\[5, 1\] here, and was \[5\]"),
        ("", [(1,)], "1 axes, not 0"),
    ],
)
def test_a_mismatch_says_which_axis_and_adds_the_message(spec, shapes, reason):
    with pytest.raises(LayerError, match=f"(?s){reason}.*in the encoder"):
        check(spec, shapes, message="in the encoder")


@pytest.mark.parametrize("specification", ["a b->a", "...a...->a", "a..->a", "ab", "a->b->c"])
def test_a_malformed_specification_is_refused_when_it_is_written(specification):
    with pytest.raises(ConfigError):
        assert_shape(specification)


def test_inputs_and_outputs_share_their_letters():
    AssertFunction("...a->...a", tl.Dense(4)).init(ShapeDtype((2, 4)))
    with pytest.raises(LayerError, match=r'output 0 .* "a" is 3 here, and was 4'):
        AssertFunction("...a->...a", tl.Dense(3)).init(ShapeDtype((2, 4)))


def test_a_decorated_class_stays_a_class_and_is_checked():
    @assert_shape("ab->ba")
    class Identity(tl.Layer):
        def forward(self, x):
            return x

    assert isinstance(Identity(), Identity)
    assert Identity()(np.zeros((2, 2))).shape == (2, 2)
    with pytest.raises(LayerError, match="Identity needs output 0"):
        Identity()(np.zeros((2, 3)))


def test_checks_move_no_path_and_stay_out_of_the_repr():
    model = tl.Serial(AssertShape("ab"), assert_shape("ab->ac")(tl.Dense)(3))
    model.init(ShapeDtype((2, 4)))
    assert list(model.named_weights()) == ["dense_0/kernel", "dense_0/bias"]
    assert "AssertShape" not in repr(model)
    assert repr(AssertShape("ab", visible_layer=True)) == "AssertShape"


def test_checking_a_built_in_class_leaves_its_other_uses_alone():
    with pytest.raises(LayerError, match="3 axes, not 2"):
        assert_shape("ab->ac")(tl.Dense)(3).init(ShapeDtype((2, 5, 4)))
    assert tl.Dense(3).output_signature(ShapeDtype((2, 5, 4))).shape == (2, 5, 3)
