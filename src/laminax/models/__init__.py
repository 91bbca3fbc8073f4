"""Architectures: functions that return combinators."""

from laminax.models.bert import BERT
from laminax.models.bert_heads import (
    BERTClassifierHead,
    BERTEmbeddingHead,
    BERTMLMHead,
    BERTPretrainingHead,
    BERTPretrainingLoss,
    BERTRegressionHead,
    BERTTaggingHead,
)
from laminax.models.gpt2 import GPT2
from laminax.models.mlp import MLP
from laminax.models.pretrained import (
    BERTTokenizer,
    Description,
    Encoding,
    GPT2Tokenizer,
    Pretrained,
    from_pretrained,
    pretrained_tokenizer,
    save_jax_export,
    save_pretrained,
)
from laminax.models.transformer import Transformer, TransformerDecoder, TransformerEncoder, TransformerLM

__all__ = [
    "BERT",
    "GPT2",
    "MLP",
    "BERTClassifierHead",
    "BERTEmbeddingHead",
    "BERTMLMHead",
    "BERTPretrainingHead",
    "BERTPretrainingLoss",
    "BERTRegressionHead",
    "BERTTaggingHead",
    "BERTTokenizer",
    "Description",
    "Encoding",
    "GPT2Tokenizer",
    "Pretrained",
    "Transformer",
    "TransformerDecoder",
    "TransformerEncoder",
    "TransformerLM",
    "from_pretrained",
    "pretrained_tokenizer",
    "save_jax_export",
    "save_pretrained",
]
