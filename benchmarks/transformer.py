"""One Adam step of a pre-norm Transformer language model, written four ways."""

import itertools

import numpy as np

from benchmarks.loops import steps_of

VOCABULARY, N_HEADS, LEARNING_RATE = 256, 4, 1e-3


def flops(width=256, n_layers=4, batch=16, length=128, **_):
    """Of the matrix products, forward and backward, with attention counted in full."""
    weights = n_layers * 12 * width**2 + width * VOCABULARY
    return 6 * batch * length * (weights + n_layers * 2 * length * width)


def random_tokens(batch, length):
    return np.random.default_rng(0).integers(0, VOCABULARY, (batch, length), dtype=np.int32)


def laminax_step(width=256, n_layers=4, batch=16, length=128, dropout=0.0, bfloat16=False, cache=None):
    import laminax

    laminax.tune_cpu()
    if cache:
        laminax.cache_compilations(cache)
    model = laminax.models.TransformerLM(VOCABULARY, width, 4 * width, n_layers, N_HEADS, length, dropout)
    tokens = random_tokens(batch, length)
    data = itertools.repeat((tokens, tokens, np.ones(tokens.shape, np.float32)))
    optimizer = laminax.optimizers.Adam(LEARNING_RATE, weight_decay_rate=0, eps=1e-8)
    precision = "bfloat16" if bfloat16 else "float32"
    return steps_of(model, data, laminax.layers.CrossEntropyLoss(), optimizer, precision=precision)


def torch_step(width=256, n_layers=4, batch=16, length=128, dropout=0.0, bfloat16=False, compiled=False):
    import torch
    from torch import nn
    from torch.nn import functional

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.output = (
                nn.LayerNorm(width),
                nn.Linear(width, 3 * width),
                nn.Linear(width, width),
            )
            self.drop = nn.Dropout(dropout)
            self.feed_forward = nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.ReLU(),
                nn.Dropout(dropout),
                nn.Linear(4 * width, width),
                nn.Dropout(dropout),
            )

        def forward(self, x):
            q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, N_HEADS, -1).permute(2, 0, 3, 1, 4)
            heads = functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
            x = x + self.drop(self.output(heads.transpose(1, 2).reshape(x.shape)))
            return x + self.feed_forward(x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Sequential(nn.Embedding(VOCABULARY, width), nn.Dropout(dropout))
            self.positions = nn.Parameter(torch.zeros(length, width))
            blocks = [Block() for _ in range(n_layers)]
            self.body = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

        def forward(self, tokens):
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
                logits = self.body(self.embed(functional.pad(tokens, (1, 0))[:, :-1]) + self.positions)
            return functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())

    model, tokens = Model(), torch.from_numpy(random_tokens(batch, length)).long()
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    loss_of = torch.compile(model) if compiled else model

    def step():
        optimizer.zero_grad()
        loss_of(tokens).backward()
        optimizer.step()

    return step


def flax_step(width=256, n_layers=4, batch=16, length=128, dropout=0.0, bfloat16=False, tuned=False):
    """With `tuned`, Flax gets laminax's allocator setting, which is no part of Flax."""
    if tuned:
        import laminax

        laminax.tune_cpu()
    import flax.linen as nn
    import jax
    import jax.numpy as jnp
    import optax

    dtype = jnp.bfloat16 if bfloat16 else jnp.float32

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            drop = nn.Dropout(dropout, deterministic=False)
            x = drop(nn.Embed(VOCABULARY, width)(jnp.pad(tokens, ((0, 0), (1, 0)))[:, :-1]))
            x += self.param("positions", nn.initializers.zeros, (length, width))
            for _ in range(n_layers):
                attention = nn.MultiHeadDotProductAttention(
                    N_HEADS, dtype=dtype, dropout_rate=dropout, broadcast_dropout=False, deterministic=False
                )
                x += drop(attention(nn.LayerNorm()(x), mask=jnp.tri(length, dtype=bool)[None, None]))
                hidden = drop(nn.relu(nn.Dense(4 * width, dtype=dtype)(nn.LayerNorm()(x))))
                x += drop(nn.Dense(width, dtype=dtype)(hidden))
            return nn.Dense(VOCABULARY, dtype=dtype)(nn.LayerNorm()(x)).astype(jnp.float32)

    model, optimizer, tokens = Model(), optax.adam(LEARNING_RATE), random_tokens(batch, length)

    def loss(weights, tokens, key):
        logits = model.apply(weights, tokens, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    return _optax_steps(loss, jax.jit(model.init)(jax.random.key(0), tokens), optimizer, tokens)


def handwritten_step(width=256, n_layers=4, batch=16, length=128):
    """Plain JAX with the levers that need no framework: the allocator, 2-D matmuls, one QKV, donation."""
    import laminax

    laminax.tune_cpu()
    import jax
    import jax.numpy as jnp
    import optax

    generator = np.random.default_rng(0)

    def dense(n_in, n_out):
        return generator.normal(0, n_in**-0.5, (n_in, n_out)).astype(np.float32), np.zeros(n_out, np.float32)

    def new_norm():
        return np.ones(width, np.float32), np.zeros(width, np.float32)

    def norm(x, scale, bias):
        x = x - x.mean(-1, keepdims=True)
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale + bias

    def affine(x, kernel, bias):
        return x @ kernel + bias

    def loss(weights, tokens, key):
        table, positions, blocks, last_norm, head = weights
        x = (table[jnp.pad(tokens, ((0, 0), (1, 0)))[:, :-1]] + positions).reshape(-1, width)
        for first_norm, qkv, output, second_norm, up, down in blocks:
            q, k, v = (
                affine(norm(x, *first_norm), *qkv)
                .reshape(batch, length, 3, N_HEADS, -1)
                .transpose(2, 0, 3, 1, 4)
            )
            scores = jnp.where(jnp.tri(length, dtype=bool), q @ k.mT / np.sqrt(width // N_HEADS), -1e9)
            x += affine((jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(-1, width), *output)
            x += affine(jax.nn.relu(affine(norm(x, *second_norm), *up)), *down)
        logits = affine(norm(x, *last_norm), *head)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens.ravel()).mean()

    blocks = [
        (
            new_norm(),
            dense(width, 3 * width),
            dense(width, width),
            new_norm(),
            dense(width, 4 * width),
            dense(4 * width, width),
        )
        for _ in range(n_layers)
    ]
    weights = (
        dense(VOCABULARY, width)[0],
        dense(length, width)[0],
        blocks,
        new_norm(),
        dense(width, VOCABULARY),
    )
    return _optax_steps(
        loss, jax.device_put(weights), optax.adam(LEARNING_RATE), random_tokens(batch, length)
    )


def _optax_steps(loss, weights, optimizer, tokens):
    import jax
    import optax

    def update(state, tokens):
        weights, slots, key = state
        key, now = jax.random.split(key)
        updates, slots = optimizer.update(jax.grad(loss)(weights, tokens, now), slots)
        return optax.apply_updates(weights, updates), slots, key

    compiled, state = jax.jit(update, donate_argnums=0), (weights, optimizer.init(weights), jax.random.key(1))

    def step():
        nonlocal state
        state = jax.block_until_ready(compiled(state, tokens))

    return step
