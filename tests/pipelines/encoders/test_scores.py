import jax
import numpy as np
import pytest

from laminax.layers import Serial
from laminax.pipelines.scores import score_classes
from laminax.pipelines.tasks.base import Merit
from laminax.pipelines.tasks.regression import score_numbers
from laminax.pipelines.tasks.tagging import EntityFScore, Scheme, score_entities
from laminax.supervised.evaluation import Evaluator
from laminax.supervised.tasks import EvalTask

IOB = ["O", "B-LOC", "I-LOC", "B-creative-work", "I-creative-work"]
IOBES = [*IOB, "E-LOC", "S-LOC"]


def noisy_tags(n_tags):
    generator = np.random.default_rng(0)
    true, noise = generator.integers(n_tags, size=(2, 50, 12))
    return true, np.where(generator.random(true.shape) < 0.25, noise, true)


@pytest.mark.parametrize(
    ("tags", "entities"),
    [
        ("B-a B-a I-a I-b O I-b", [("a", 0, 0), ("a", 1, 2), ("b", 3, 3), ("b", 5, 5)]),
        ("B-a E-a E-a S-a I-a", [("a", 0, 1), ("a", 2, 2), ("a", 3, 3), ("a", 4, 4)]),
        ("U-a B-a L-a", [("a", 0, 0), ("a", 1, 2)]),
        ("PER PER O LOC", [("PER", 0, 1), ("LOC", 3, 3)]),
        ("B I B O", [("entity", 0, 1), ("entity", 2, 2)]),
        ("NN NN IN", [("NN", 0, 0), ("NN", 1, 1), ("IN", 2, 2)]),
    ],
)
def test_each_scheme_gives_its_entities(tags, entities):
    names = sorted(set(tags.split()))
    assert Scheme(names).entities([names.index(tag) for tag in tags.split()]) == entities


def test_an_entity_counts_only_if_it_is_whole():
    scores = score_entities([[1, 2, 0, 3], [1]], [[1, 0, 0, 3], [0]], IOB)
    assert scores.classes == {"LOC": (0, 0, 0, 2), "creative-work": (1, 1, 1, 1)}
    assert scores.averages == {"micro": (1 / 2, 1 / 3, 0.4, 3), "macro": (0.5, 0.5, 0.5, 3)}
    assert score_entities([[0]], [[0]], IOB).overall == {"f1": 0}


def test_the_metric_in_training_skips_later_tokens_and_equals_the_final_score():
    true, predicted = noisy_tags(len(IOBES))
    weights = np.random.default_rng(1).choice([0, 0.25, 1], true.shape, p=[0.2, 0.1, 0.7])
    words = [[row[counts == 1] for row, counts in zip(it, weights, strict=True)] for it in (true, predicted)]
    f1 = jax.jit(EntityFScore(IOBES).__call__)((np.eye(len(IOBES))[predicted], true, weights))
    assert float(f1) == pytest.approx(score_entities(*words, IOBES).overall["f1"])


@pytest.mark.parametrize("loss", [0.02766, 0.02738])
def test_merit_tells_apart_losses_that_are_close(loss):
    logits = np.log(np.float32([[np.exp(-loss), 1 - np.exp(-loss)]]))
    task = EvalTask(
        [(logits, np.zeros(1, np.int32), np.ones(1, np.float32))] * 2, [Merit()], n_eval_batches=2
    )
    [merit] = Evaluator(Serial(), task)().values()
    assert (1 - merit) * 1e4 == pytest.approx(loss, abs=1e-6)


def test_undefined_figures_for_numbers_are_left_out():
    assert score_numbers([2.0], [5.0]).overall == {"rmse": 3, "mae": 3}
    assert score_numbers([0, 2], [1, 1]).overall == {"rmse": 1, "mae": 1, "r2": 0}


def assert_same(ours, theirs):
    assert ours == pytest.approx([theirs[it] for it in ("precision", "recall", "f1-score", "support")])


@pytest.mark.peers
def test_classes_and_numbers_are_scored_as_by_scikit_learn():
    from sklearn import metrics

    true, predicted = (it.ravel() for it in noisy_tags(4))
    true[0], predicted[1] = 4, 5  # One class is never predicted, one never true, and one neither.
    ours = score_classes(true, predicted, list("0123456"))
    theirs = metrics.classification_report(true, predicted, output_dict=True, zero_division=0)
    assert list(ours.classes) == list("012345") and ours.overall["accuracy"] == theirs["accuracy"]
    for name, score in (ours.classes | {"macro avg": ours.averages["macro"]}).items():
        assert_same(score, theirs[name])
    functions = metrics.root_mean_squared_error, metrics.mean_absolute_error, metrics.r2_score
    numbers = list(score_numbers(true, predicted).overall.values())
    assert numbers[:3] == pytest.approx([it(true, predicted) for it in functions])


@pytest.mark.peers
@pytest.mark.parametrize("tags", [IOB, IOBES])
def test_entities_are_scored_as_by_seqeval(tags):
    from seqeval.metrics import classification_report

    true, predicted = noisy_tags(len(tags))
    ours = score_entities(true, predicted, tags)
    theirs = classification_report(
        *(np.array(tags)[it].tolist() for it in (true, predicted)), output_dict=True
    )
    assert list(ours.classes) == ["LOC", "creative-work"]
    for name, score in (ours.classes | {f"{name} avg": it for name, it in ours.averages.items()}).items():
        assert_same(score, theirs[name])
