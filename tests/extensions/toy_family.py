"""A family from outside the package: an encoder with no attention, no biases, and a setting that is text."""

import jax.numpy as jnp

from laminax import layers as tl
from laminax.models import pretrained


def build(vocab_size, d_model, n_layers, max_len, pad_id, pooling, head, mode):
    def pool(sequence, mask):
        total = jnp.where(mask[:, 0, 0, :, None], sequence, 0).sum(axis=1)
        return total / mask.sum(axis=-1)[:, 0] if pooling == "mean" else total

    top = None if head is None else tl.Serial(head, name="head")
    return tl.Serial(
        tl.Select([0], n_in=3),  # token ids
        tl.Branch(tl.Embedding(vocab_size, d_model, name="words"), tl.PaddingMask(pad_id)),  # vectors, mask
        [tl.Dense(d_model, use_bias=False, name=f"mix_{index}") for index in range(n_layers)],
        tl.Branch(tl.Fn("Pool", pool), tl.Select([0, 1])),  # pooled, sequence, mask
        None if top and top.n_in == 3 else tl.Select([0, 1], n_in=3),
        top,
    )


def weight_names(settings):
    names = pretrained.table("lookup", "words")
    for index in range(settings["n_layers"]):
        names |= pretrained.dense(f"layers.{index}", f"mix_{index}")
    return names


FAMILY = pretrained.Family(
    name="bag",
    build=build,
    settings={
        "vocab_size": pretrained.Setting("vocab_size", 18),
        "d_model": pretrained.Setting("width", 8),
        "n_layers": pretrained.Setting("depth", 1),
        "max_len": pretrained.Setting("limit", 16),
        "pad_id": pretrained.Setting("pad_token_id", 0),
        "pooling": pretrained.Setting("pooling", "mean"),
    },
    weight_names=weight_names,
    tokenizer=pretrained.get_family("bert").tokenizer,
    is_encoder=True,
    tasks={"encoder": "BagModel", "classification": "BagForSequenceClassification"},
    heads={"classification": pretrained.dense("classifier", "head/classifier")},
    bare_architecture="BagModel",
    prefix="bag.",
)
pretrained.register_family(FAMILY)
