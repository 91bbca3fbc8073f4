"""Tiny checkpoints in Hugging Face's layout, and the papers' forward passes over them in plain NumPy."""

import json
import math

import numpy as np
from safetensors.numpy import save_file

PIECES = "[PAD] [UNK] [CLS] [SEP] [MASK] all work and no play ##s make jack a cafe , 中 文".split()  # noqa: SIM905
WIDTH = 8
BERT_CONFIG = {
    "model_type": "bert",
    "hidden_size": WIDTH,
    "vocab_size": len(PIECES),
    "max_position_embeddings": 16,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
}
GPT2_PIECES = ["a", "b", "Ġ", "ab", "Ġab", "<|endoftext|>"]
GPT2_CONFIG = {
    "model_type": "gpt2",
    "vocab_size": 6,
    "n_embd": WIDTH,
    "n_head": 2,
    "n_layer": 1,
    "n_positions": 12,
    "eos_token_id": 5,
}


def drawn(tables, layers):
    shapes = {f"{name}.weight": shape for name, shape in (tables | layers).items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    generator = np.random.default_rng(0)
    return {name: generator.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def bert_arrays(n_classes=0):
    square, block = (WIDTH, WIDTH), "bert.encoder.layer.0"
    arrays = drawn(
        {
            "bert.embeddings.word_embeddings": (len(PIECES), WIDTH),
            "bert.embeddings.position_embeddings": (16, WIDTH),
            "bert.embeddings.token_type_embeddings": (2, WIDTH),
        },
        {
            "bert.embeddings.LayerNorm": (WIDTH,),
            **{
                f"{block}.attention.{it}": square
                for it in ("self.query", "self.key", "self.value", "output.dense")
            },
            f"{block}.attention.output.LayerNorm": (WIDTH,),
            f"{block}.intermediate.dense": (12, WIDTH),
            f"{block}.output.dense": (WIDTH, 12),
            f"{block}.output.LayerNorm": (WIDTH,),
            "bert.pooler.dense": square,
            "cls.predictions.transform.dense": square,
            "cls.predictions.transform.LayerNorm": (WIDTH,),
            "cls.seq_relationship": (2, WIDTH),
            **({"classifier": (n_classes, WIDTH)} if n_classes else {}),
        },
    )
    return arrays | {"cls.predictions.bias": np.linspace(-1, 1, len(PIECES), dtype=np.float32)}


def gpt2_arrays():
    layers = {"attn.c_attn": (24, 8), "attn.c_proj": (8, 8), "mlp.c_fc": (32, 8), "mlp.c_proj": (8, 32)}
    layers = {f"h.0.{name}": shape for name, shape in (layers | {"ln_1": (8,), "ln_2": (8,)}).items()}
    arrays = drawn({"wte": (6, WIDTH), "wpe": (12, WIDTH)}, layers | {"ln_f": (8,)})
    return {name: array.T.copy() if ".c_" in name else array for name, array in arrays.items()}


def write_files(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents), "utf-8")
    return folder


def write_bert(folder, arrays=None, pieces=PIECES, files=None, **config):
    write_files(
        folder, {"config.json": BERT_CONFIG | config, "vocab.txt": "\n".join(pieces) + "\n"} | (files or {})
    )
    save_file(bert_arrays() if arrays is None else arrays, folder / "model.safetensors")
    return folder


def write_gpt2(folder, **config):
    vocabulary = {piece: id_ for id_, piece in enumerate(GPT2_PIECES)}
    files = {
        "config.json": GPT2_CONFIG | config,
        "vocab.json": vocabulary,
        "merges.txt": "#version: 0.2\na b\nĠ ab\n",
    }
    save_file(gpt2_arrays(), write_files(folder, files) / "model.safetensors")
    return folder


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def linear(arrays, name, x):
    return x @ arrays[f"{name}.weight"].T + arrays[f"{name}.bias"]


def normalized(arrays, name, x, epsilon=1e-12):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return x * arrays[f"{name}.weight"] + arrays[f"{name}.bias"]


def attended(queries, keys, values, n_heads, visible=True):
    heads = []
    for q, k, v in zip(*(np.split(it, n_heads, -1) for it in (queries, keys, values)), strict=True):
        scores = np.exp(q @ k.T / q.shape[-1] ** 0.5) * visible
        heads.append(scores / scores.sum(-1, keepdims=True) @ v)
    return np.concatenate(heads, -1)


def bert_forward(arrays, ids, types, n_heads=2, n_layers=1, activation=gelu, epsilon=1e-12):
    """`(pooled, sequence)` of one text with no padding."""
    rows = {"word": ids, "token_type": types, "position": range(len(ids))}
    x = sum(arrays[f"bert.embeddings.{kind}_embeddings.weight"][list(at)] for kind, at in rows.items())
    x = normalized(arrays, "bert.embeddings.LayerNorm", x.astype(np.float64), epsilon)
    for block in (f"bert.encoder.layer.{index}" for index in range(n_layers)):
        projected = (linear(arrays, f"{block}.attention.self.{it}", x) for it in ("query", "key", "value"))
        x = x + linear(arrays, f"{block}.attention.output.dense", attended(*projected, n_heads))
        x = normalized(arrays, f"{block}.attention.output.LayerNorm", x, epsilon)
        x = x + linear(
            arrays, f"{block}.output.dense", activation(linear(arrays, f"{block}.intermediate.dense", x))
        )
        x = normalized(arrays, f"{block}.output.LayerNorm", x, epsilon)
    return np.tanh(linear(arrays, "bert.pooler.dense", x[0])), x


def masked_lm_forward(arrays, sequence):
    x = gelu(linear(arrays, "cls.predictions.transform.dense", sequence))
    x = normalized(arrays, "cls.predictions.transform.LayerNorm", x)
    return x @ arrays["bert.embeddings.word_embeddings.weight"].T + arrays["cls.predictions.bias"]


def gpt2_forward(ids):
    arrays = {name: array.T if ".c_" in name else array for name, array in gpt2_arrays().items()}
    x = (arrays["wte.weight"][list(ids)] + arrays["wpe.weight"][: len(ids)]).astype(np.float64)
    projected = np.split(linear(arrays, "h.0.attn.c_attn", normalized(arrays, "h.0.ln_1", x, 1e-5)), 3, -1)
    x = x + linear(arrays, "h.0.attn.c_proj", attended(*projected, 2, np.tri(len(ids))))
    hidden = linear(arrays, "h.0.mlp.c_fc", normalized(arrays, "h.0.ln_2", x, 1e-5))
    hidden = hidden * (1 + np.tanh((2 / math.pi) ** 0.5 * (hidden + 0.044715 * hidden**3))) / 2
    return (
        normalized(arrays, "ln_f", x + linear(arrays, "h.0.mlp.c_proj", hidden), 1e-5)
        @ arrays["wte.weight"].T
    )


def sentence_files(*kinds, **pooling):
    modules = [
        {"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    return {"modules.json": modules, "1_Pooling/config.json": pooling}
