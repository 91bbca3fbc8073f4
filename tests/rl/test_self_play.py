import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from laminax import rl
from laminax.errors import ConfigError
from laminax.rl import games
from laminax.rl.replay import Replay, Reservoir

# The chance of betting or calling in Kuhn's equilibrium of 1950 in which the first player never bluffs.
EQUILIBRIUM = {"0": 0, "1": 0, "2": 0, "0p": 1 / 3, "1p": 0, "2p": 1, "0b": 0, "1b": 1 / 3, "2b": 1}
EQUILIBRIUM |= {"0pb": 0, "1pb": 1 / 3, "2pb": 1}


@pytest.mark.parametrize(
    ("betting", "expected"),  # The last two are OpenSpiel's figures.
    [(EQUILIBRIUM, 0), (dict.fromkeys(EQUILIBRIUM, 0.5), 11 / 24), (dict.fromkeys(EQUILIBRIUM, 1), 1 / 3)],
)
def test_exploitability_of_known_policies(betting, expected):
    tree = rl.GameTree("kuhn_poker")
    policy = [[1 - betting[name], betting[name]] for name in tree.names]
    assert tree.exploitability(policy) == pytest.approx(expected, abs=1e-12)


@pytest.mark.peers
@pytest.mark.parametrize("name", ["kuhn_poker", "leduc_poker", "kuhn_poker(players=3)"])
def test_exploitability_is_openspiels(name):
    spiel = pytest.importorskip("pyspiel")
    tree = rl.GameTree(name)
    policy = np.random.default_rng(0).random(tree.states.is_legal.shape) * tree.states.is_legal
    policy /= policy.sum(axis=1, keepdims=True)
    rows = zip(tree.names, policy, strict=True)
    table = {key: [(int(it), row[it]) for it in np.flatnonzero(row)] for key, row in rows}
    assert tree.exploitability(policy) == pytest.approx(spiel.exploitability(spiel.load_game(name), table))


def test_a_reservoir_keeps_early_and_late_rows_alike_and_only_those_it_is_told_to():
    def filled(key):
        reservoir = Reservoir.empty(10, np.zeros(1, np.int32))
        for batch, part in zip(np.arange(120).reshape(3, 40), jax.random.split(key, 3), strict=True):
            reservoir = reservoir.added(batch, batch % 2 == 1, part)
        return reservoir.rows

    counts = np.bincount(jax.jit(jax.vmap(filled))(jax.random.split(jax.random.PRNGKey(0), 3000)).ravel())
    assert not counts[::2].any()
    np.testing.assert_allclose(counts[1::2] / 3000, 10 / 60, atol=0.025)


def test_a_replay_skips_the_rows_that_it_is_told_to():
    replay = (
        Replay.empty(3, jnp.zeros(1, int))
        .added(jnp.array([1, 2]))
        .added(jnp.array([3, 4, 5]), np.array([1, 0, 1], bool))
    )
    assert (replay.rows.tolist(), int(replay.cursor)) == ([5, 2, 3], 1)


class Lopsided:
    """One move each. The first player may play 0 or 2 and the second 1 or 2; the first wins if they match."""

    def __init__(self, moves=()):
        self.moves = moves

    def current_player(self):
        return len(self.moves) if len(self.moves) < 2 else games.TERMINAL

    def legal_actions(self):
        return [len(self.moves), 2]

    def child(self, action):
        return type(self)((*self.moves, action))

    def returns(self):
        return [1, -1] if len(set(self.moves)) == 1 else [-1, 1]

    def information_state_string(self):
        return "nothing"

    def information_state_tensor(self):
        return [1.0]


def test_it_plays_only_legal_actions_learns_and_resumes_exactly(tmp_path):
    def trained(n_steps, folder):
        options = {
            "n_envs": 32,
            "batch_size": 32,
            "anticipation": 0.5,
            "replay_size": 999,
            "reservoir_size": 999,
        }
        agent = rl.NFSP(Lopsided(), hidden_sizes=(8,), output_dir=folder, progress=False, **options)
        agent.run_until(256 * n_steps)
        return agent

    trained(20, tmp_path)
    agent = trained(150, tmp_path)
    policy = agent.average_policy()
    np.testing.assert_array_equal(policy, trained(150, None).average_policy())
    assert policy[0, 1] == policy[1, 0] == 0 and policy[1, 1] > 0.9
    assert set(np.asarray(agent.memory.replay.rows[0]).tolist()) == {0, 2, 4, 5}


def test_a_game_past_the_limit_or_with_forgetful_players_is_refused(monkeypatch):
    class Forgetful(Lopsided):
        def current_player(self):
            return min(super().current_player(), 0)

    with pytest.raises(ConfigError, match="forgets"):
        rl.GameTree(Forgetful())
    monkeypatch.setattr(games, "MAX_HISTORIES", 20)
    with pytest.raises(ConfigError, match="over 20 histories"):
        rl.GameTree("kuhn_poker")


def test_chances_that_do_not_sum_to_one_are_refused(monkeypatch):
    monkeypatch.setattr(games.KuhnPoker, "chance_outcomes", lambda _: [(0, 1 / 3), (1, 1 / 3)])
    with pytest.raises(ConfigError, match="sum to 1"):
        rl.GameTree("kuhn_poker")


@pytest.mark.peers
@pytest.mark.parametrize("name", ["pig", "catch", "leduc_poker(foo=1)"])
def test_a_game_that_openspiel_cannot_lay_out_is_refused(name):
    pytest.importorskip("pyspiel")
    with pytest.raises(ConfigError, match="cannot lay out"):
        rl.GameTree(name)


@pytest.mark.peers
def test_it_learns_a_game_of_openspiels(laminax, tmp_path):
    pytest.importorskip("pyspiel")
    settings = "--set", 'NFSP.game="leduc_poker"', "--set", "train.steps=300000"
    laminax("train", "nfsp_kuhn", "--output-dir", tmp_path, *settings)
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["exploitability"] < 2  # Random play has 2.37.


@pytest.mark.slow
def test_the_shipped_config_nears_an_equilibrium_on_four_seeds_of_five(laminax, tmp_path):
    ends = []
    for seed in range(5):
        laminax(
            "train", "nfsp_kuhn", "--output-dir", tmp_path / f"{seed}", "--set", f"train.random_seed={seed}"
        )
        ends.append(
            json.loads((tmp_path / f"{seed}/metrics.jsonl").read_text().splitlines()[-1])["exploitability"]
        )
    assert sorted(ends)[3] < 0.06, ends
    assert f"{ends[-1]:.3g}"[:-1] in laminax("eval", tmp_path / "4")
