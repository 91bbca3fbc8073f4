import jax
import numpy as np
import pytest

from laminax import data, models, shapes, trees
from laminax.errors import LayerError
from laminax.layers.base import initialization

IDS = shapes.ShapeDtype((1, 4), np.int32)


def test_the_default_sizes_have_the_weight_count_of_bert_base():
    laid_out, _ = initialization.infer(models.BERT(n_layers=1), (IDS, IDS, IDS))
    block = {path: it for path, it in laid_out.named_weights().items() if path.startswith("block_0/")}
    assert trees.count(laid_out.named_weights()) + 11 * trees.count(block) == 109_482_240


@pytest.mark.parametrize(
    ("pooling", "normalize", "expected"),
    [
        ("mean", False, [-3, 4]),
        ("mean", True, [-0.6, 0.8]),
        ("cls", False, [-2, 2]),
        ("max", False, [-2, 6]),
        ("mean_sqrt_len", False, [-6 / 2**0.5, 8 / 2**0.5]),
    ],
)
def test_pooling_leaves_out_the_padding(pooling, normalize, expected):
    sequence, mask = np.array([[[-2, 2], [-4, 6], [9, 9]]], np.float32), np.array([[True, True, False]])
    pooled = jax.jit(models.BERTEmbeddingHead(pooling, normalize=normalize))((None, sequence, mask))
    np.testing.assert_allclose(pooled, [expected], rtol=1e-6)


def test_the_pretraining_loss_adds_its_parts_over_the_batches_that_data_makes():
    examples = data.CreateBertInputs(cls_id=1, sep_id=2)([([5, 6], [7], 1)] * 2)
    batch = next(data.Batch(2)(data.mask_random_tokens(examples, 9, 0.5, 1, 2, 3, 4)))
    model = models.BERT(4, 9, 8, 2, 2, 4, 1, head=models.BERTPretrainingHead)
    logits = jax.tree.map(lambda it: np.zeros(it.shape), model.output_signature(shapes.signature(batch[:3])))
    assert jax.jit(models.BERTPretrainingLoss())((*logits, *batch[3:])) == pytest.approx(
        np.log(2) + np.log(9)
    )


def test_a_masked_lm_head_on_its_own_says_what_it_needs():
    with pytest.raises(LayerError, match=r"BERT\(head=BERTMLMHead\)"):
        models.BERTMLMHead()((np.ones(2), np.ones(2)))
