"""Small seeded cases that run unchanged against `trax` and against `laminax`.

Each builder takes the package, so one table serves both the recorder and the comparison.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable
    inputs: tuple


def floats(*shape, seed=0):
    return np.random.RandomState([seed, *shape]).standard_normal(shape).astype(np.float32)


def seeded_weight(index, shape):
    """Stands in for a model's weight leaf, at a scale that keeps outputs of order one."""
    values = floats(*shape, seed=1000 + index)
    if len(shape) < 2:
        return np.float32(0.5) + np.float32(0.25) * values if index % 2 else np.float32(0.5) * values
    return values / np.float32(np.sqrt(np.prod(shape[:-1])))


def call(path, *args, **kwargs):
    """A builder that calls `package.path`. An argument made by `call` or `name` is built first."""

    def build(package):
        def resolve(value):
            if isinstance(value, list):
                return [resolve(item) for item in value]
            return value(package) if hasattr(value, "label") else value

        constructor = operator.attrgetter(path)(package)
        return constructor(*map(resolve, args), **{key: resolve(value) for key, value in kwargs.items()})

    words = [*map(_label, args), *(f"{key}={_label(value)}" for key, value in kwargs.items())]
    build.label = f"{path.rpartition('.')[2]}({','.join(words)})"
    return build


def name(path):
    """A builder that gives `package.path` itself, for arguments that are constructors."""
    return labelled(path.rpartition(".")[2], lambda package: operator.attrgetter(path)(package))


def labelled(label, build):
    build.label = label
    return build


def _label(value):
    if isinstance(value, list):
        return f"[{','.join(map(_label, value))}]"
    if isinstance(value, np.ndarray):
        return "array"
    return getattr(value, "label", None) or str(value).replace(" ", "")


class Room:
    """`Room("layers").Dense(3)` is `call("layers.Dense", 3)`."""

    def __init__(self, path):
        self._path = path

    def __getattr__(self, constructor):
        return lambda *args, **kwargs: call(f"{self._path}.{constructor}", *args, **kwargs)


tl, models = Room("layers"), Room("models")


def on(inputs, *builders):
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    return [Case(build.label, build, inputs) for build in builders]


def fn(label, function, n_out=1):
    return labelled(label, lambda package: package.layers.Fn(label, function, n_out=n_out))


def body(label, build):
    return labelled(label, lambda package: lambda mode=None: build(package))


X, Y, Z = (floats(2, 3, 4, seed=seed) for seed in range(3))
ROW = floats(2, 4)
LONG = floats(2, 8, 4)
IMAGES = floats(2, 5, 6, 3)
TOKENS = np.array([[3, 2, 4, 0], [1, 4, 0, 0]], np.int32)
TARGETS = np.array([[2, 1, 0], [4, 3, 3]], np.int32)
LABELS = np.array([X[0].argmax(-1), [0, X[1, 1].argmax(), 2]], np.int32)
WEIGHTS = np.array([[1, 0.5, 0], [2, 1, 1]], np.float32)
KEEP = np.array([[1, 1, 0], [1, 1, 1]], np.float32)
MASK = (KEEP > 0)[:, None, None, :]
LONG_MASK = np.arange(8) < np.array([[8], [5]])
LOG_PROBS = X - np.log(np.exp(X).sum(-1, keepdims=True))
PROBABILITIES = np.array([[0.2], [0.7], [0.9], [0.4]], np.float32)
BITS = np.array([[1], [0], [1], [0]], np.int32)
FRAMES = np.random.RandomState(0).randint(0, 256, (1, 5, 8, 8, 2)).astype(np.uint8)

RUNNING_SUM = tl.Serial(tl.Add(), tl.Dense(4), tl.Dup())
LESS_FIRST_ROW = fn("LessFirstRow", lambda x: x - x[0])
CUMULATIVE = fn("Cumulative", lambda x: jnp.cumsum(x, axis=1))
WITH_SIDE = fn("WithSide", lambda x: (x + 1, 2 * x), n_out=2)
WITH_SIDES = fn("WithSides", lambda x: (x - 1, 3 * x, -x), n_out=3)
ALWAYS, NEVER = fn("Always", lambda x: x.max() > 0), fn("Never", lambda x: x.max() < 0)
SHARED = labelled("SharedDense", lambda package: package.layers.Serial([package.layers.Dense(4)] * 2))
CHECKED = labelled(
    "assert_shape(Dense)",
    lambda package: package.layers.assert_shape("...a->...b")(lambda: package.layers.Dense(2))(),
)

COMBINATORS = [
    *on(X, tl.Serial(), tl.Serial(tl.Dense(3), [tl.Relu(), [tl.Dense(2)]]), SHARED, tl.Dup(), tl.Drop()),
    *on(X, tl.Branch(tl.Dense(2), None, [tl.Dense(3), tl.Tanh()]), tl.Residual(tl.Dense(4), tl.Tanh())),
    *on(X, tl.Residual(tl.Dense(3), tl.Dense(2), shortcut=tl.Dense(2)), tl.Split(), tl.Split(3, axis=1)),
    *on(X, tl.Cache(tl.Dense(2)), tl.Accelerate(tl.Dense(2)), tl.Scan(tl.Dense(2), n_carry=0)),
    *on(X, tl.BatchLeadingAxes(tl.Dense(2)), tl.Bidirectional(CUMULATIVE), tl.Bidirectional(tl.GRU(4))),
    *on(X, tl.Bidirectional(tl.Dense(2), merge_layer=tl.Add()), tl.SerialWithSideOutputs([WITH_SIDE] * 2)),
    *on(X, tl.SerialWithSideOutputs([WITH_SIDES, WITH_SIDE], [2, 1])),
    *on(X, tl.AssertFunction("...a->...b", tl.Dense(2)), CHECKED),
    *on(IMAGES, tl.BatchLeadingAxes(tl.Flatten(), 2)),
    *on(LONG[0], tl.Chunk(LESS_FIRST_ROW, 2), tl.Chunk(LESS_FIRST_ROW, 3), tl.Chunk(tl.Dense(2), 4)),
    *on((X, Y), tl.Parallel(tl.Dense(2), tl.Dense(3)), tl.Parallel(None, tl.Negate()), tl.Swap(), tl.Add()),
    *on((X, Y), tl.SubtractTop(), tl.Multiply(), tl.Concatenate(), tl.Branch(tl.Negate(), tl.Add(), [])),
    *on((X, Y), tl.Residual(tl.Multiply()), tl.Residual(tl.Swap()), tl.AssertShape("ab4,...c")),
    *on((X, Y), tl.Cond(ALWAYS, tl.Dense(2), tl.Dense(2)), tl.Cond(NEVER, tl.Dense(2), tl.Dense(2))),
    *on((X, Y), tl.Cond(NEVER, tl.Negate())),
    *on((X, Y, Z), tl.Gate(), tl.Concatenate(3, axis=0), tl.Select([2, 0, 0]), tl.Select([1], n_in=3)),
    *on((X, Y[0]), tl.Scan(RUNNING_SUM)),
    *on((X, ROW), tl.Scan(RUNNING_SUM, axis=1), tl.Scan(RUNNING_SUM, axis=1, remat=True)),
]

CORE = [
    *on(X, tl.Dense(3), tl.Dense(3, use_bias=False), tl.Dropout(0.5, mode="eval"), tl.Dropout(0.0)),
    *on(X, tl.Flatten(), tl.Flatten(0), tl.LogSoftmax(), tl.LogSoftmax(1), tl.Softmax(), tl.Softmax(0)),
    *on(X, tl.LogSumExp(), tl.LogSumExp(1), tl.ArgMax(), tl.ArgMax(1), tl.Mean(), tl.Mean(1, True)),
    *on(X, tl.Min(), tl.Min(0, True), tl.Max(), tl.Max(1, True), tl.Sum(), tl.Sum(1, True), tl.Negate()),
    *on(X, tl.StopGradient(), tl.ThresholdToBinary(), tl.ThresholdToBinary(-0.2), tl.PrintShape()),
    *on(TOKENS, tl.Embedding(5, 3), tl.ToFloat()),
    *on((), tl.Weights(tl.RandomNormalInitializer(), (2, 3)), tl.RandomUniform(2.0, 2.0, (3,))),
    *on(LONG, *(tl.LocallyConnected1d(2, 3, padding=padding) for padding in ("VALID", "SAME", "WRAP"))),
    *on(LONG, tl.LocallyConnected1d(2, 1, use_bias=False), tl.LocallyConnected1d(2, 5, padding="SAME")),
    *on(X, tl.Relu(), tl.ParametricRelu(), tl.ParametricRelu(2.0), tl.LeakyRelu(), tl.LeakyRelu(0.3)),
    *on(X, tl.Elu(), tl.Elu(0.5), tl.Selu(), tl.Gelu(), tl.FastGelu(), tl.Sigmoid(), tl.Tanh(), tl.Exp()),
    *on(X, tl.HardSigmoid(), tl.HardTanh(), tl.Softplus(), tl.Swish(), tl.Glu(), tl.ThresholdedLinearUnit()),
    *on(PROBABILITIES, tl.Log()),
]

HEADS = {"n_heads": 2, "d_qk": 3, "d_v": 5}
# Hashes are random, so every chunk must see every position for the result to be fixed.
ONE_CHUNK = {**HEADS, "chunk_len": 8, "n_chunks_before": 0, "n_buckets": 2}
PROJECTIONS = [tl.Dense(6), tl.Dense(6), tl.Dense(6), tl.Dense(4)]
ATTENTION = [
    *on((X, MASK), tl.Attention(4), tl.Attention(4, n_heads=2)),
    *on((X, Y, Z, MASK), tl.AttentionQKV(4, n_heads=2), tl.PureAttention(), tl.PureAttention(2)),
    *on((X, Y, Z, MASK[:, 0]), call("layers.attention.DotProductAttention")),
    *on((X, Y, Z), tl.DotProductCausalAttention()),
    *on(X, tl.CausalAttention(4), tl.CausalAttention(4, n_heads=2)),
    *on(X, tl.ConfigurableAttention(*PROJECTIONS, tl.DotProductCausalAttention(), n_heads=2)),
    *on(X, tl.SplitIntoHeads(2), tl.SplitIntoHeads(2, False), tl.MergeHeads(2)),
    *on(floats(2, 2, 3, 4), tl.MergeHeads(2, False)),
    *on(TOKENS, tl.PaddingMask(), tl.PaddingMask(4), tl.ShiftRight(), tl.ShiftRight(2)),
    *on(TOKENS, tl.ShiftRight(mode="predict")),
    *on((LONG, MASK), tl.EncoderDecoderMask()),
    *on(X, tl.PositionalEncoding(8), tl.PositionalEncoding(8, d_feature=2), tl.Rotate()),
    *on(X, tl.PositionalEncoding(8, start_from_zero_prob=0.0, max_offset_to_add=4, mode="eval")),
    *on(X, tl.SinCosPositionalEncoding(mode="eval")),
    *on(LONG, tl.AxialPositionalEncoding((2, 4), (1, 3))),
    *on(floats(1, 2, 3, 4), tl.AxialPositionalEncoding((2, 3), (2, 2))),
    *on(LONG, tl.SelfAttention(**HEADS), tl.SelfAttention(**HEADS, causal=True, bias=True)),
    *on(LONG, tl.SelfAttention(**HEADS, share_qk=True)),
    *on(LONG, tl.SelfAttention(**HEADS, share_qk=True, causal=True, bias=True)),
    *on(LONG, tl.SelfAttention(**HEADS, chunk_len=2, n_chunks_before=1, n_chunks_after=1)),
    *on(LONG, tl.SelfAttention(**HEADS, causal=True, chunk_len=2, n_chunks_before=1)),
    *on((LONG, LONG_MASK), tl.SelfAttention(**HEADS, masked=True)),
    *on(LONG, tl.LSHSelfAttention(**ONE_CHUNK, causal=True), tl.LSHSelfAttention(**ONE_CHUNK, n_hashes=2)),
    *on((LONG, LONG_MASK), tl.LSHSelfAttention(**HEADS, masked=True, chunk_len=4, n_buckets=2)),
]

POOLS = (tl.MaxPool, tl.AvgPool, tl.SumPool)
CONVOLUTION_AND_NORMS = [
    *on(IMAGES, tl.Conv(2, (2, 3)), tl.Conv(2, (3, 3), (2, 2), "SAME")),
    *on(IMAGES, tl.Conv(2, (1, 1), use_bias=False), tl.ConvTranspose(2, (2, 3))),
    *on(IMAGES, tl.ConvTranspose(2, (3, 3), (2, 2), "SAME")),
    *on(IMAGES[None], tl.Conv(2, (3, 2))),
    *on(LONG, tl.Conv1d(2, 3), tl.Conv1d(2, 3, stride=2, padding="SAME"), tl.CausalConv(2)),
    *on(LONG, tl.CausalConv(2, 2, use_bias=False), tl.CausalDepthwiseConv(), tl.AvgPool((3,), (2,))),
    *on(IMAGES, *(pool() for pool in POOLS), *(pool((3, 3), (2, 2), "SAME") for pool in POOLS)),
    *on(X, tl.LayerNorm(), tl.LayerNorm(center=False), tl.LayerNorm(epsilon=0.1)),
    *on(IMAGES, tl.BatchNorm(), tl.BatchNorm(mode="eval"), tl.BatchNorm(epsilon=0.1, momentum=0.5)),
    *on(IMAGES, tl.BatchNorm(center=False), tl.BatchNorm(scale=False)),
    *on(LONG[0], tl.BatchNorm(axis=(0,))),
    *on(IMAGES, tl.FilterResponseNorm(), tl.FilterResponseNorm(learn_epsilon=True)),
]

HALF = tl.ReversibleHalfResidual(tl.Dense(4), tl.Tanh())
DENSE_4 = body("Dense4", tl.Dense(4))
RECURRENT_AND_REVERSIBLE = [
    *on(X, tl.LSTM(4), tl.LSTM(4, return_state=True), tl.GRU(4), tl.SRU(4), tl.SRU(4, tl.Tanh())),
    *on((X, floats(2, 8)), tl.LSTM(4, return_state=True, initial_state=True)),
    *on((ROW, floats(2, 6)), tl.LSTMCell(3), tl.LSTMCell(3, forget_bias=2.0)),
    *on((ROW, floats(2, 3)), tl.GRUCell(3), tl.GRUCell(3, forget_bias=2.0)),
    *on(X, tl.MakeZeroState(), tl.MakeZeroState(2), tl.GeneralGRUCell(DENSE_4, dropout_rate_c=0.0)),
    *on(X, tl.GeneralGRUCell(DENSE_4, DENSE_4, dropout_rate_c=0.0, sigmoid_bias=-1.0)),
    *on(IMAGES, tl.ConvGRUCell(3)),
    *on((X, Y), HALF, tl.ReversibleSwap(), tl.ReversibleSelect([1, 0, 0])),
    *on((X, Y), tl.ReversibleSerial(HALF, tl.ReversibleSwap(), HALF)),
    *on((X, Y, Z), tl.ReversibleHalfResidual(tl.Multiply())),
    *on(
        (X, Y, KEEP > 0),
        tl.ReversibleHalfResidual(tl.LayerNorm(), attention_layer=tl.SelfAttention(**HEADS, masked=True)),
    ),
]

# The last class is neither true nor predicted anywhere.
SCORES = np.eye(4, dtype=np.float32)[[0, 0, 1, 1, 2, 2, 2]]
CLASSES = np.array([0, 1, 1, 1, 2, 0, 1], np.int32)
F_SCORES = (tl.MacroAveragedFScore, tl.WeightedFScore)
LOSSES = [
    *on((LOG_PROBS, LABELS, WEIGHTS), tl.CrossEntropyLoss(), tl.CrossEntropySum()),
    *on((X, LABELS, WEIGHTS), tl.CrossEntropyLossWithLogSoftmax(), tl.WeightedCategoryCrossEntropy()),
    *on((X, LABELS, WEIGHTS), tl.WeightedCategoryCrossEntropy(0.1), tl.WeightedCategoryAccuracy()),
    *on((X, LABELS, WEIGHTS), tl.WeightedCategoryCrossEntropy(0.1, cutoff=1.0), tl.Accuracy()),
    *on((X, LABELS, KEEP), tl.SequenceAccuracy(), tl.MaskedSequenceAccuracy()),
    *on((X, LABELS), tl.CategoryCrossEntropy(), tl.CategoryCrossEntropy(0.2), tl.CategoryAccuracy()),
    *on((SCORES, CLASSES), *(score() for score in F_SCORES), *(score(2.0, 1) for score in F_SCORES)),
    *on((X, (Y > 0).astype(np.int32)), tl.BinaryCrossEntropy()),
    # The weights are equal because Trax's two binary losses ignore differences between them.
    *on(
        (PROBABILITIES, BITS, 0 * PROBABILITIES + 2), tl.BinaryCrossEntropyLoss(), tl.BinaryCrossEntropySum()
    ),
    *on((PROBABILITIES, BITS, PROBABILITIES), tl.Accuracy(tl.ThresholdToBinary())),
    *on((X, Y, np.abs(Z)), tl.L2Loss(), tl.SmoothL1Loss()),
    *on((X, Y), tl.WeightedSum()),
]

TINY = {"d_model": 4, "d_ff": 6, "n_heads": 2, "max_len": 8, "mode": "eval"}
REFORMER = {**TINY, "d_attention_key": 3, "d_attention_value": 3, "n_layers": 1}
# The models ask a distribution only for its width.
ACTIONS = labelled("three_actions", lambda package: type("Distribution", (), {"n_inputs": 3})())
TRUNK = {"body": body("Dense5", tl.Dense(5)), "normalizer": body("LayerNorm", tl.LayerNorm())}
INJECTED = {"inject_actions": True, "inject_actions_dim": 3}
MODELS = [
    *on(X, models.MLP((5, 2)), models.MLP((5, 2), name("layers.Tanh"), out_activation=True, flatten=False)),
    *on(TOKENS, models.TransformerLM(5, n_layers=2, **TINY)),
    *on(TOKENS, models.TransformerEncoder(5, 3, n_layers=1, ff_activation=name("layers.Gelu"), **TINY)),
    *on(TOKENS, models.TransformerDecoder(5, n_layers=1, **TINY)),
    *on(X, models.TransformerDecoder(n_layers=1, **TINY)),
    *on((TOKENS, TARGETS), models.Transformer(5, n_encoder_layers=1, n_decoder_layers=1, **TINY)),
    *on((TOKENS, TARGETS), models.Transformer(5, 7, n_encoder_layers=1, n_decoder_layers=2, **TINY)),
    *on(TOKENS, models.RNNLM(5, 4, mode="eval"), models.GRULM(5, 4, 2)),
    *on(TOKENS, models.RNNLM(5, 4, 2, name("layers.GRUCell"), 1, mode="eval")),
    *on((TOKENS, TARGETS), models.LSTMSeq2SeqAttn(5, 7, 4, 2, 2, 2)),
    # A bright image, or so deep and narrow a model gives little but its biases.
    *on(100 * floats(1, 224, 224, 1), models.Resnet50(1, 3, mode="eval")),
    *on(floats(1, 32, 32, 1), *(models.WideResnet(n, 1, 3, mode="eval") for n in (1, 3))),
    *on(TOKENS, models.ReformerLM(5, **{**REFORMER, "n_layers": 2})),
    *on(TOKENS, models.ReformerLM(5, **REFORMER, pos_type="sin-cos", ff_use_sru=1)),
    *on(TOKENS, models.ReformerLM(5, **REFORMER, pos_type="no", ff_chunk_size=2, attention_chunk_size=1)),
    *on(
        TOKENS,
        models.ReformerLM(5, **REFORMER, pos_type="axial", pos_axial_shape=(2, 2), pos_d_axial_embs=(1, 3)),
    ),
    *on(FRAMES, models.AtariCnn(4, (2, 3), 5), models.AtariCnn(2, (2, 3), 5)),
    *on(X, models.Policy(ACTIONS), models.Policy(ACTIONS, **TRUNK, batch_axes=2), models.Value(**TRUNK)),
    *on(X, models.Quality(**TRUNK, n_actions=3), models.PolicyAndValue(ACTIONS, **TRUNK)),
    *on(X, models.PolicyAndValue(ACTIONS, **TRUNK, joint=False)),
    *on((X, Y), models.Value(**TRUNK, **INJECTED, inject_actions_n_layers=2)),
    *on(
        (X, TARGETS),
        models.Value(**INJECTED, is_discrete=True, vocab_size=5, multiplicative_action_injection=True),
    ),
]

LAYERS = [
    *COMBINATORS,
    *CORE,
    *ATTENTION,
    *CONVOLUTION_AND_NORMS,
    *RECURRENT_AND_REVERSIBLE,
    *LOSSES,
    *MODELS,
]

COVARIANCE = np.array([[2, 0.5], [0.5, 1]], np.float32)
FUNCTIONS = [
    tl.one_hot(TOKENS, 5),
    tl.log_softmax(X),
    tl.log_softmax(X, axis=1),
    tl.logsoftmax_sample(LOG_PROBS, temperature=0.0),
    tl.log_gaussian_pdf(ROW[0, :2], ROW[1, :2], COVARIANCE),
    # Trax's formula is right only for unit variances.
    tl.log_gaussian_diag_pdf(ROW[0], ROW[1], np.ones(4, np.float32)),
    call("fastmath.top_k", ROW, 2),
    labelled("FlattenList()", lambda package: package.layers.FlattenList()(([[X, Y], [Z, [ROW]]],))),
]

# Pairs of a case and those of its initial leaves that owe nothing to chance, noise of 1e-6 aside.
FIXED_INITIAL_WEIGHTS = [
    *((case, slice(None)) for case in on(X, tl.PositionalEncoding(16), tl.LayerNorm())),
    *((case, slice(None)) for case in on(X, tl.ThresholdedLinearUnit())),
    *((case, slice(None)) for case in on(IMAGES, tl.BatchNorm(), tl.FilterResponseNorm(learn_epsilon=True))),
    *((case, slice(1)) for case in on(X, tl.PositionalEncoding(16, d_feature=2))),
    *((case, slice(1, None, 2)) for case in on(X, tl.Dense(3), tl.LSTM(4), tl.GRU(4))),
    *((case, slice(1, None, 2)) for case in on((ROW, floats(2, 6)), tl.LSTMCell(3, forget_bias=2.0))),
    *((case, slice(1, None, 2)) for case in on((ROW, floats(2, 3)), tl.GRUCell(3, forget_bias=2.0))),
    *((case, slice(4, None)) for case in on(X, tl.SelfAttention(**HEADS, bias=True))),
]

# Layers wide enough to show the spread of their first weight leaf. Windows of one keep the fans Trax's.
WIDE = floats(1, 2, 100)
DEFAULT_INITIALIZERS = [
    *on(WIDE, tl.Dense(300), tl.Conv1d(300, 1), tl.CausalConv(300, 1), tl.LocallyConnected1d(300, 1)),
    *on(WIDE, tl.LSTM(100), tl.GRU(100), tl.SelfAttention(4, 80, 20)),
    *on(WIDE[None], tl.Conv(300, (1, 1)), tl.ConvTranspose(300, (1, 1))),
    *on(TOKENS, tl.Embedding(100, 300)),
    *on(floats(1, 100, 300), tl.AxialPositionalEncoding((100, 1), (299, 1))),
]

INITIALIZER_SHAPE = (100, 300)
INITIALIZERS = [
    tl.RandomNormalInitializer(),
    tl.RandomUniformInitializer(),
    tl.ScaledInitializer(-1, -2, 2.0, "fan_out", "uniform"),
    tl.ScaledInitializer(-2, -1, 0.5, "fan_in", "normal"),
    tl.GlorotNormalInitializer(),
    tl.GlorotUniformInitializer(),
    tl.GlorotUniformInitializer(scale=3.0),
    tl.LeCunNormalInitializer(),
    tl.LeCunUniformInitializer(),
    tl.KaimingNormalInitializer(),
    tl.KaimingUniformInitializer(),
    tl.KaimingUniformInitializer(param=1.0),
    tl.OrthogonalInitializer(),
    tl.OrthogonalInitializer(2.0),
]
