from laminax import models
from tests.layers.contract_cases import TOKENS, Case, ids

CASES = {
    "BERT": Case(
        lambda: models.BERT(4, 4, 5, 2, 2, 4, 1, head=models.BERTPretrainingHead),
        (TOKENS, ids(2, 5, limit=2), TOKENS),
    ),
    "GPT2": Case(lambda: models.GPT2(4, 4, 4, 1, 2, 5, mode="eval"), TOKENS, decodes=True),
}
