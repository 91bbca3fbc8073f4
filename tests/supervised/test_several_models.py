"""`Frozen`, and loading one part of a model."""

import itertools

import jax
import numpy as np
import optax
import pytest

import laminax
from laminax import config, data, optimizers, shapes
from laminax import layers as tl
from laminax.errors import CheckpointError
from laminax.supervised import Loop, TrainTask, train

X = np.random.default_rng(0).normal(2, 3, (8, 3)).astype(np.float32)


def Backbone():
    return tl.Serial(tl.Dense(4), tl.BatchNorm(axis=0, momentum=0.5), tl.Dropout(0.5), name="backbone")


def Model(backbone, n_outputs=3):
    return tl.Serial(backbone, tl.Dense(n_outputs, name="head"))


def loop_of(model, *optimizers, **settings):
    tasks = [TrainTask(itertools.repeat((X, X)), tl.L2Loss(), optimizer) for optimizer in optimizers]
    return Loop(model, tasks, progress=False, **settings)


def arrays(model):
    return jax.device_get(model.named_weights() | model.named_state())


def test_frozen_weights_get_no_gradient_but_the_inputs_do():
    layer = tl.Frozen([dense := tl.Dense(2), tl.Dropout(0.5)])
    weights, state = layer.init(shapes.signature(X))
    of_x, of_weights = jax.grad(lambda x, it: layer.pure_fn(x, it, state, None)[0].sum(), (0, 1))(X, weights)
    np.testing.assert_allclose(of_x, np.tile(dense.weights[0].sum(axis=1), (8, 1)), rtol=1e-6)
    assert not any(it.any() for it in jax.tree.leaves(of_weights))


@pytest.mark.parametrize(
    "optimizer",
    [optimizers.AdamW(0.1, weight_decay=0.5, no_decay="scale"), optax.adamw(0.1, weight_decay=0.5)],
)
def test_a_frozen_backbone_keeps_its_paths_weights_and_statistics_and_has_no_slots(
    optimizer, tmp_path, caplog
):
    backbone = Backbone()
    loop = loop_of(Model(tl.Frozen(backbone)), optimizer, output_dir=tmp_path)
    before = arrays(loop.model)
    loop.run(3)
    after = arrays(loop.model)
    assert {path for path in after if (after[path] != before[path]).any()} == {"head/kernel", "head/bias"}
    assert {path for path, it in loop.state.tasks[0].slots.items() if it} == {"head/kernel", "head/bias"}
    assert not caplog.text
    np.testing.assert_equal(arrays(laminax.load(tmp_path, Model(Backbone()))), after)


def test_a_layer_that_is_also_used_outside_is_trained_by_that_use_alone():
    shared = tl.Dense(1, lambda shape, key: np.full(shape, 2.0), use_bias=False)
    task = TrainTask([(np.ones((1, 1)), np.zeros(1))], tl.L2Loss(), optimizers.SGD(1 / 16))
    Loop(tl.Serial(tl.Frozen(shared), shared), task, progress=False).run(1)
    assert shared.weights[0, 0] == 2 - 2 * 4 * 2 / 16


def test_a_loaded_teacher_stays_in_eval_mode_while_it_teaches(tmp_path):
    loop_of(Model(Backbone()), optimizers.SGD(), output_dir=tmp_path).run(1)
    teacher = laminax.load(tmp_path, Backbone(), part="backbone")
    loop_of(Model(tl.Frozen(teacher)), optimizers.SGD())
    assert {layer.mode for layer in teacher.sublayers} == {"eval"}


@pytest.mark.parametrize(
    ("wrap", "frozen", "warns"),
    [
        (tl.Serial, ["backbone"], True),
        (tl.Serial, ["dense_0"], False),
        (tl.Serial, ["backbone", "head"], False),  # The second task trains it.
        (tl.Frozen, ["backbone"], False),
    ],
)
def test_an_optimizer_that_leaves_statistics_moving_gets_a_warning(wrap, frozen, warns, caplog):
    loop_of(Model(wrap(Backbone())), *(optimizers.SGD(frozen=it) for it in frozen))
    assert ("backbone/batch_norm_0" in caplog.text and "tl.Frozen" in caplog.text) == warns


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    loop = loop_of(Model(Backbone()), optimizers.SGD(), output_dir=folder, ema_decay=0.9)
    loop.run(3)
    return folder, jax.device_get(loop.state.average | loop.state.layer_state)


@pytest.mark.parametrize(
    ("build", "part", "own_path"),
    [
        (Backbone, "backbone", "backbone/"),
        (lambda: tl.Serial(Backbone().sublayers), "backbone", ""),
        (lambda: tl.Dense(4), "backbone/dense_0", "dense_0/"),
        (lambda: Model(Backbone()), "head", "head/"),
    ],
)
def test_a_part_loads_alone_or_from_a_whole_model(run, build, part, own_path):
    folder, saved = run
    loaded = laminax.load(folder, build(), part=part)
    wanted = {
        own_path + path.removeprefix(f"{part}/"): it for path, it in saved.items() if path.startswith(part)
    }
    np.testing.assert_equal(arrays(loaded), wanted)
    assert loaded.mode == "eval"


def test_a_part_loads_into_a_model_with_another_head(run):
    model = Model(tl.Frozen(Backbone()), n_outputs=7)
    laminax.load(run[0], model, part="backbone")
    model.init(shapes.signature(X))
    np.testing.assert_array_equal(arrays(model)["backbone/dense_0/kernel"], run[1]["backbone/dense_0/kernel"])
    assert model(X).shape == (8, 7)


def test_a_part_that_cannot_load_gets_a_clear_error(run):
    with pytest.raises(CheckpointError, match=r'no weights under "backbon". Did you mean "backbone"'):
        laminax.load(run[0], Backbone(), part="backbon")
    with pytest.raises(CheckpointError, match="call its init first, or give the whole model"):
        laminax.load(run[0], head := tl.Dense(3), part="head")
    head.init(shapes.ShapeDtype((1, 4)))
    np.testing.assert_array_equal(laminax.load(run[0], head, part="head").weights[0], run[1]["head/kernel"])


def test_a_part_of_a_run_from_gin_needs_no_model(tmp_path):
    config.parse(bindings=["train.model = @MLP", "MLP.layer_widths = (5, 3)"])
    loop = train(tmp_path, loss_fn=tl.L2Loss, inputs=data.make_inputs([(X, X)]), steps=1, eval_steps=1)
    loaded = laminax.load(tmp_path, part="dense_1")
    np.testing.assert_array_equal(loaded.weights[0], loop.model.named_weights()["dense_1/kernel"])
