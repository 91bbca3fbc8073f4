from laminax import models
from tests.layers.contract_cases import MASK, Case, X, Y

CASES = {"BERTEmbeddingHead": Case(lambda: models.BERTEmbeddingHead(normalize=True), (Y[:, 0], X, MASK))}
