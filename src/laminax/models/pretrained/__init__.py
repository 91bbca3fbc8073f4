"""Models that were trained elsewhere: importing them, describing them and exporting them again."""

from laminax.models.pretrained.description import Description, Pretrained
from laminax.models.pretrained.exporting import save_jax_export, save_pretrained
from laminax.models.pretrained.importing import from_pretrained, pretrained_tokenizer
from laminax.models.pretrained.tokenizer import BERTTokenizer, Encoding, GPT2Tokenizer

__all__ = [
    "BERTTokenizer",
    "Description",
    "Encoding",
    "GPT2Tokenizer",
    "Pretrained",
    "from_pretrained",
    "pretrained_tokenizer",
    "save_jax_export",
    "save_pretrained",
]
