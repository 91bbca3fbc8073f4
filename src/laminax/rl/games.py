"""Turn-based games, laid out as arrays so that play compiles and values are exact."""

import dataclasses
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from laminax.config import trust
from laminax.errors import ConfigError, did_you_mean, import_extra

CHANCE, TERMINAL = -1, -4  # In place of a player, as OpenSpiel numbers them.
MAX_HISTORIES = 1_000_000


@dataclasses.dataclass(frozen=True)
class KuhnPoker:
    """A state of Kuhn's poker, with the methods of OpenSpiel's states that a `GameTree` calls.

    Each of two players stakes 1 and is dealt one of three cards. They then pass (0) or bet 1 more (1).

    >>> KuhnPoker().child(2).child(0).child(1).child(1).returns()
    [2, -2]
    """

    cards: tuple[int, ...] = ()
    moves: str = ""

    def current_player(self) -> int:
        if len(self.cards) < 2:
            return CHANCE
        return len(self.moves) % 2 if self.moves in ("", "p", "b", "pb") else TERMINAL

    def chance_outcomes(self) -> list[tuple[int, float]]:
        return [(card, 1 / (3 - len(self.cards))) for card in range(3) if card not in self.cards]

    def legal_actions(self) -> list[int]:
        return [0, 1]

    def child(self, action: int) -> "KuhnPoker":
        if len(self.cards) < 2:
            return KuhnPoker((*self.cards, action))
        return KuhnPoker(self.cards, self.moves + "pb"[action])

    def returns(self) -> list[int]:
        first_wins = len(self.moves) == 2 if self.moves.endswith("bp") else self.cards[0] > self.cards[1]
        gain = (2 if self.moves.endswith("bb") else 1) * (1 if first_wins else -1)
        return [gain, -gain]

    def information_state_string(self) -> str:
        return f"{self.cards[self.current_player()]}{self.moves}"

    def information_state_tensor(self) -> list[bool]:
        moves = [self.moves[turn : turn + 1] == move for turn in range(2) for move in "pb"]
        return [card == self.cards[self.current_player()] for card in range(3)] + moves


class Histories(NamedTuple):
    """Arrays with a row for each node of a game's tree. A parent comes before its children."""

    players: Any  # Who moves, or CHANCE, or TERMINAL.
    first_children: Any  # The others follow it, in the order of their actions.
    chances: Any  # The product of the probabilities of the chance moves that lead here.
    cumulative: Any  # For a chance move, the cumulative probability among its siblings.
    information: Any  # The index of the mover's information state, or 0.
    sequences: Any  # For each player, `information * n_actions + action` of its last move, or -1.
    returns: Any  # For each player, at the end of a game, and otherwise 0.


class InformationStates(NamedTuple):
    """Arrays with a row for each information state."""

    players: Any
    features: Any
    is_legal: Any  # For each action.
    parents: Any  # The player's last sequence, or -1.


class GameTree:
    """All the histories of a game with perfect recall, up to a million of them.

    >>> tree = GameTree("kuhn_poker")
    >>> round(tree.exploitability(np.full((12, 2), 0.5)), 4)
    0.4583

    `game` is "kuhn_poker", the name of another of OpenSpiel's games, such as "leduc_poker", a game that
    OpenSpiel loaded, or the first state of your own, with the methods of `KuhnPoker`. A policy is an array
    `[information states, actions]` of probabilities, and `names` has the name of each row.
    """

    def __init__(self, game: Any) -> None:
        self.names: list[str] = []
        try:
            nodes, states = self._walk(_first_state(game))
        except getattr(sys.modules.get("pyspiel"), "SpielError", ()) as error:
            raise ConfigError(
                f"OpenSpiel cannot lay out the game {game}: {error} A game needs valid parameters, "
                "information-state strings, and chance outcomes that are listed."
            ) from error
        self.n_players = len(next(it["returns"] for it in nodes if it["returns"] is not None))
        self.n_actions = 1 + max(max(it["actions"]) for it in states)

        def sequence(move: tuple[int, int] | None) -> int:
            return -1 if move is None else move[0] * self.n_actions + move[1]

        for node in nodes:
            node["returns"] = node["returns"] or [0.0] * self.n_players
            node["sequences"] = [sequence(node["moves"].get(it)) for it in range(self.n_players)]
        for state in states:
            state["is_legal"] = np.isin(np.arange(self.n_actions), state["actions"])
            state["parents"] = sequence(state["move"])
        self.histories = Histories(*(np.array([it[name] for it in nodes]) for name in Histories._fields))
        self.states = InformationStates(
            *(np.array([it[name] for it in states]) for name in InformationStates._fields)
        )

    def _walk(self, first: Any) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        nodes = [{"state": first, "chances": 1.0, "cumulative": 1.0, "moves": {}}]
        states, indices = list[dict[str, Any]](), dict[tuple[int, str], int]()
        for node in nodes:  # Breadth first: the loop appends each node's children.
            state, player = node["state"], node["state"].current_player()
            node.update(state=None, players=player, first_children=len(nodes), information=0, returns=None)
            if player == TERMINAL:
                node.update(returns=list(state.returns()), first_children=0)
            elif player == CHANCE:
                nodes.extend(_chance_children(state, node))
            elif player < 0:
                raise ConfigError(
                    "The players must take turns. OpenSpiel's load_game_as_turn_based makes them."
                )
            else:
                name, actions = state.information_state_string(), sorted(state.legal_actions())
                known = {"players": player, "actions": actions, "move": node["moves"].get(player)}
                if (index := indices.setdefault((player, name), len(states))) == len(states):
                    states.append(known | {"features": np.array(_features(state), np.float32)})
                    self.names.append(name)
                elif not known.items() <= {it: states[index][it] for it in known}.items():
                    raise ConfigError(
                        f"Player {player} forgets its own moves in the information state {name!r}."
                    )
                node["information"] = index
                for action in actions:
                    moves = node["moves"] | {player: (index, action)}
                    nodes.append(
                        {
                            "state": state.child(action),
                            "chances": node["chances"],
                            "cumulative": 1.0,
                            "moves": moves,
                        }
                    )
            if len(nodes) > MAX_HISTORIES:
                raise ConfigError(f"The game has over {MAX_HISTORIES:,} histories, which is the limit.")
        return nodes, states

    def exploitability(self, policy: Any) -> float:
        """What a player gains, on average, by its best response to the others. It is 0 at an equilibrium."""
        policy, states, nodes = np.asarray(policy, np.float64), self.states, self.histories
        is_distribution = policy.shape == states.is_legal.shape and (policy >= 0).all()
        if not is_distribution or not np.allclose((policy * states.is_legal).sum(axis=1), 1, atol=1e-4):
            raise ConfigError(f"A policy is {list(states.is_legal.shape)} probabilities of legal actions.")
        # For each sequence, the chance that its player makes all its moves. The last entry is for no move.
        played = np.ones(policy.size + 1)
        for index, parent in enumerate(states.parents):
            played[:-1].reshape(policy.shape)[index] = played[parent] * policy[index]
        reach, gain = played[nodes.sequences], 0.0
        for player in range(self.n_players):
            payoffs = nodes.chances * np.delete(reach, player, axis=1).prod(axis=1) * nodes.returns[:, player]
            values = np.bincount(nodes.sequences[:, player] % len(played), payoffs, len(played))
            for index in np.flatnonzero(states.players == player)[::-1]:
                values[states.parents[index]] += (
                    values[:-1].reshape(policy.shape)[index, states.is_legal[index]].max()
                )
            gain += values[-1] - payoffs @ reach[:, player]
        return float(gain / self.n_players)


def _chance_children(state: Any, node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    actions, probabilities = zip(*state.chance_outcomes(), strict=True)
    if min(probabilities) < 0 or abs(sum(probabilities) - 1) > 1e-5:
        raise ConfigError(
            f"The game's chance outcomes need probabilities that sum to 1, got {probabilities}."
        )
    cumulative = [*np.cumsum(probabilities[:-1]), 1.0]
    for action, probability, bound in zip(actions, probabilities, cumulative, strict=True):
        chance = node["chances"] * probability
        yield {"state": state.child(action), "chances": chance, "cumulative": bound, "moves": node["moves"]}


def _features(state: Any) -> Any:
    """Games of perfect information, such as tic-tac-toe, have only a tensor of what is seen now."""
    if hasattr(state, "get_game") and not state.get_game().get_type().provides_information_state_tensor:
        return state.observation_tensor()
    return state.information_state_tensor()


def _first_state(game: Any) -> Any:
    if game == "kuhn_poker":
        return KuhnPoker()
    if isinstance(game, str):
        spiel = import_extra("pyspiel", "games", f'The game "{game}"')
        if (name := game.partition("(")[0]) not in spiel.registered_names():
            raise ConfigError(
                f'OpenSpiel has no game "{name}".{did_you_mean(name, spiel.registered_names())}'
            )
        # Any parameter other than a number or a Boolean could name a file.
        if not re.fullmatch(r"\w+(\((\w+=(-?[\d.]+|[Tt]rue|[Ff]alse),?)*\))?", game):
            trust.require_users_choice(game, "load the game")
        game = spiel.load_game(game)
    return game.new_initial_state() if hasattr(game, "new_initial_state") else game
