from laminax import rl
from laminax.models.atari_cnn import AtariCnn
from laminax.models.mlp import MLP
from laminax.models.rl import PolicyAndValue
from tests.layers.contract_cases import Case, X, floats

CASES = {
    "RunningNorm": Case(rl.RunningNorm, X),
    "PolicyAndValue": Case(lambda: PolicyAndValue(rl.Categorical(2), lambda mode: MLP((3,)), joint=False), X),
    "AtariCnn": Case(lambda: AtariCnn(2, (2,), 3), 100 * floats(1, 2, 3, 3, 1)),
}
