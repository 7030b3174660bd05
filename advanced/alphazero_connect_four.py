# %% [markdown]
"""
# Lesson 15. AlphaZero: think ahead, then learn what you thought

A board game differs from all our other tasks in one way: we know its rules. So the agent can try
moves in its head before it makes one. Looking ahead with a network's help finds better moves than
the network would alone, and those better moves are then something for the network to learn. Then
the better network makes the looking ahead better. That loop is AlphaZero. It starts from nothing,
and its only opponent is itself.

    network ──► hunches ──► search ──► better moves ──► games against itself
       ▲                                                        │
       └─────── learn the search's moves, and who won ──────────┘

Papers: Silver et al., "Mastering the game of Go without human knowledge" (2017), and "A general
reinforcement learning algorithm that masters chess, shogi, and Go through self-play" (2018).

    pip install open_spiel                                            # the rules of many games
    python alphazero_connect_four.py --run-dir runs/four              # train, then plot
    python alphazero_connect_four.py --run-dir runs/four --role play  # now play against it

You should see its share of the points, against a program with five times its look-aheads, pass
90% in a run of 15 to 25 minutes. docs/alphazero.md has commands for tic-tac-toe, chess and
more machines.

A new process cannot read a notebook's cells, so in a notebook self-play runs in one thread instead
of `N_WORKERS` processes. It learns in the same way, and takes longer.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.21,<2.23", "gymnasium>=1.4,<1.5", "numpy>=2.1,<3",
#     "matplotlib>=3.10,<4", "tqdm>=4.67,<5", "tensorboard>=2.21,<2.23", "ml_dtypes!=0.7.0",
#     "open_spiel>=2.0,<2.1",
#     "pygame>=2.6,<3; python_version < '3.14'", "pygame-ce; python_version >= '3.14'",
# ]
# ///

# %% shared="imports"
# Setting up (safe to skip).
from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # hide TensorFlow's start-up messages
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # or some CPUs print a notice all the same
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # small networks are fastest on one thread
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
_passes = "new_fusion_emitters", "loop_unrolling", "slp_vectorizer"  # these slow down compiling
_without = ",".join(f"xla_cpu_disable_{name}" for name in _passes)
os.environ.setdefault("XLA_FLAGS", f"--xla_backend_extra_options={_without}")
gc.disable()  # the imports leave no garbage, and looking for it takes seconds
# Hide these for a moment, or Keras loads them for nothing.
_spared = [name for name in ("IPython", "jax", "scipy", "sklearn") if not sys.modules.get(name)]
sys.modules.update(dict[str, Any].fromkeys(_spared))  # type: ignore[arg-type]

import gymnasium as gym
import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from tqdm import tqdm

for _name in _spared:
    del sys.modules[_name]
gc.freeze()
gc.enable()
_kept = atexit.register(id, input)  # TensorFlow has noted its address, so Jupyter must not free it
# %% shared="helpers"
IN_NOTEBOOK = "get_ipython" in globals()  # a cell under `if IN_NOTEBOOK:` is something to look at


class Stop(Exception):
    """Stop(message) or Stop(message, exit_code): a problem that needs no traceback."""

    def _render_traceback_(self) -> list[str]:  # what a notebook shows
        return [self.args[0]]


def require(condition: object, message: str) -> None:
    if not condition:
        raise Stop(message)


def finite(name: str, value: Any) -> Any:
    if False in np.isfinite(value).tobytes():  # one byte for each number; quicker than `.all()`
        raise FloatingPointError(f"{name} is NaN or infinite")
    return value


# %%
import collections
import math

# %% [markdown]
# ## Constants

# %%
GAME: str = "connect_four"  # or tic_tac_toe, chess, othello: OpenSpiel's two-player board games
ROLE: str = "all"  # all, or just one of trainer, self-play and play
MAX_EPISODE_STEPS: int = 200  # a game of this many moves is called a draw
SEED: int = 0  # sets the first weights and the opponent; self-play differs in every process
TOTAL_STEPS: int = 800_000  # train until at least this many positions have been taken in

SIMULATIONS: int = 16  # looks ahead for each move of self-play; more gives better, fewer games
C_PUCT: float = 1.25  # the search's curiosity; more tries more moves, and looks less deep
CANDIDATES: int = 4  # moves that self-play weighs up; 0 searches as the AlphaZero papers do
Q_WEIGHT: float = 5.0  # how far the search's findings overrule the hunch; more trusts them more
NOISE_SHARE: float = 0.25  # with 0 candidates: the noise in the root's priors; more explores more
TEMPERATURE: float = 1.0  # how freely self-play picks among the searched moves; 0 takes the top
TEMPERATURE_MOVES: int = 30  # from this move on, it always takes the top; later is more varied
RANDOM_MOVES: int = 24  # a game opens with up to this many random moves; more sees odder positions
N_WORKERS: int = 2  # self-play processes; more is faster, up to one for each core
N_GAMES: int = 128  # games that each process plays side by side; more makes each move cheaper

GAMMA: float = 1.0  # discounts outcomes as targets; below 1, a distant win counts for less
SEARCH_SHARE: float = 0.75  # the search's share of the value's target; 0 is the outcome alone
FILTERS: int = 32  # sets the width of the convolutions; more sees more, and runs slower
HIDDEN_UNITS: int = 128  # the width of the dense layers; wider can learn more, and runs slower
BUFFER_SIZE: int = 120_000  # positions remembered; more is steadier, and keeps weak play longer
BATCH_SIZE: int = 256  # positions in one update; more is steadier and slower
STEPS_PER_UPDATE: int = 64  # new positions for each update; more means less learning per game
PASSES: int = 1  # gradient steps on each batch, at most; more gets more out of it
LEARNING_RATE: float = 0.0003  # the step size, before its multiplier; higher is bolder at first
KL_TARGET: float = 0.004  # how far each update should move the policy; higher is bolder
SETTLING_SHARE: float = 0.5  # the last share of the run, in which steps shrink; 0 keeps them bold
WEIGHT_DECAY: float = 0.00003  # the charge on large weights; more learns less by heart

ARENA_EVERY: int = 10_000  # positions between matches for the title; fewer spreads news sooner
ARENA_GAMES: int = 100  # games in such a match; more is fairer and slower
ARENA_SIMULATIONS: int = 4  # looks ahead for each move there; few, so that the networks decide
PLAY_SIMULATIONS: int = 200  # looks ahead for each move against the fixed opponent, or you
OPPONENT_ROLLOUTS: int = 1_000  # the fixed opponent's simulations; more is stronger and slower
FINAL_GAMES: int = 100  # games against it at the end; more gives a surer score
YOU_START: bool = True  # with --role play: you make the first move

EVAL_EVERY: int = 200_000  # positions between evaluations
EVAL_EPISODES: int = 20  # games in an evaluation; more draws a surer curve, 0 turns them off
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 20  # the window of the moving reward curve; wider is smoother


# %% [markdown]
# ## The game
#
# In Connect Four, two players take turns to drop a counter into one of seven columns, and the first
# with four in a line wins. The rules come from the OpenSpiel library. A **position** (OpenSpiel
# says "state") knows whose turn it is and which moves are legal, and `child(move)` returns the
# position after a move, leaving the old one as it was.
#
# The only reward is the **outcome** z (no relation to lesson 6's noise): 1 for a win, −1 for a
# loss, 0 for a draw. One player's gain is the other's loss, so a value always belongs to somebody,
# and changes sign for the other.
#
# The network sees a stack of **planes**, each the size of the board: one that marks each player's
# counters, and so on. We add a plane that says whose turn it is. Where we know the layout, we also
# put the mover's counters first, so that what is learned for one colour serves both.


# %%
COUNTER_PLANES = {"connect_four": [0, 1], "tic_tac_toe": [2, 1]}  # player 0's, then player 1's
Position = Any  # an OpenSpiel state


def load_game() -> Any:
    """Return the rules, if they are of a kind that we can search."""
    try:
        import pyspiel
    except ImportError:
        raise Stop("The rules come from OpenSpiel: pip install open_spiel") from None
    known = GAME.split("(")[0] in pyspiel.registered_names()
    require(known, f"OpenSpiel has no game {GAME!r}. Try --game tic_tac_toe, chess or othello.")
    try:
        game = pyspiel.load_game(GAME)
    except pyspiel.SpielError:
        raise Stop(f"OpenSpiel cannot set up {GAME!r}. Check its options in --game.") from None
    kind = game.get_type()
    traits = {x.name for x in (kind.dynamics, kind.chance_mode, kind.information, kind.utility)}
    suitable = traits == {"SEQUENTIAL", "DETERMINISTIC", "PERFECT_INFORMATION", "ZERO_SUM"}
    suitable = suitable and game.num_players() == 2 and kind.provides_observation_tensor
    require(suitable, "--game needs two opponents who take turns, with no luck and no secrets.")
    return game


def is_over(position: Position) -> bool:
    return bool(position.is_terminal() or position.move_number() >= MAX_EPISODE_STEPS)


def outcome(position: Position, player: int) -> float:
    """Return z for this player, once the game is over."""
    return float(np.sign(position.returns()[player])) if position.is_terminal() else 0.0


def planes(positions: list[Position]) -> np.ndarray:
    """Return what the network sees, as float32 (batch, rows, columns, planes)."""
    from open_spiel.python.observation import make_observation

    game = positions[0].get_game()
    camera = make_observation(game)  # writes into NumPy, which is quicker than asking for lists
    seen = np.empty((len(positions), camera.tensor.size), np.float32)
    for row, position in zip(seen, positions, strict=True):
        camera.set_from(position, position.current_player())
        row[:] = camera.tensor
    # OpenSpiel gives (planes, rows, columns), or fewer dimensions for a game with no flat board.
    seen = seen.reshape(-1, *[1, 1, *game.observation_tensor_shape()][-3:])
    movers = np.array([p.current_player() for p in positions], np.float32).reshape(-1, 1, 1, 1)
    if order := COUNTER_PLANES.get(GAME):
        seen = np.where(movers, seen[:, order[::-1]], seen[:, order])
    turn = np.broadcast_to(movers, seen[:, :1].shape)  # all zeros for player 0, and ones for 1
    return np.concatenate([seen, turn], axis=1).transpose(0, 2, 3, 1).copy()


def can_win_at_once(position: Position) -> bool:
    following, mover = map(position.child, position.legal_actions()), position.current_player()
    return any(p.is_terminal() and outcome(p, mover) > 0 for p in following)


def random_opening(game: Any, rng: np.random.Generator) -> Position:
    """Return a position some random moves into a game, with something left to search."""
    position = game.new_initial_state()
    most = min(game.max_game_length(), MAX_EPISODE_STEPS) * 2 // 3  # for a game that is short
    for _ in range(rng.integers(min(RANDOM_MOVES, most) + 1)):
        following = position.child(rng.choice(position.legal_actions()))
        if not (is_over(following) or can_win_at_once(following)):
            position = following
    return position


# %% [markdown]
# Here is a position three moves into a game, and the network's view of it. In Connect Four it is
# the second player's turn, so the first plane holds that player's single counter, the next holds
# the opponent's two, and the last is all ones.

# %%
if IN_NOTEBOOK:
    early = load_game().new_initial_state()
    for nth in range(3):
        options = early.legal_actions()
        later = early.child(options[nth % len(options)])
        if not is_over(later):
            early = later
    print(early)
    view = planes([early])[0]
    first_row = "lower" if GAME == "connect_four" else "upper"  # its rows count from the floor
    figure, panels = plt.subplots(1, min(view.shape[2], 6), figsize=(8, 2.5), squeeze=False)
    for place, panel in enumerate(panels[0]):
        panel.imshow(view[..., place], vmin=0, vmax=1, cmap="Blues", origin=first_row)
        panel.set(title=f"plane {place}", xticks=[], yticks=[])
    plt.show()


# %% [markdown]
# ## The network: a hunch and a verdict
#
# One network gives two answers. Its policy is a hunch about which moves deserve a look: a **prior**
# probability P for each. Its value v, from −1 to 1, is a verdict on the position for the player to
# move. Illegal moves are **masked**: their logits are left out of the softmax.
#
# The papers' network has dozens of layers. Ours looks at the board through every 4 × 4 window, just
# large enough for a line of four, and boils each view down to a few numbers. Dense layers then put
# the views together. The last two add a correction to x, rather than replace it, which makes a deep
# network as easy to train as a shallow one. The saved policy maps `planes` to [logits, v]:
# (batch, moves) and (batch, 1).
#
# The search will keep each position in a `Node`, with its legal `moves`. A `Judge` is how it puts
# its questions to a network.


# %%
def build_network(game: Any) -> keras.Model:
    board = keras.Input(planes([game.new_initial_state()]).shape[1:])
    window = [min(4, side) for side in board.shape[1:3]]
    x = keras.layers.Conv2D(8 * FILTERS, window, activation="relu")(board)  # (3, 4, 256)
    x = keras.layers.Conv2D(2 * FILTERS, 1, activation="relu")(x)  # (3, 4, 64)
    x = keras.layers.Dense(HIDDEN_UNITS, activation="relu")(keras.layers.Flatten()(x))
    for _ in range(2):
        tidy = keras.layers.LayerNormalization()(x)  # at a mean of 0 and a spread of 1
        x = keras.layers.Add()([x, keras.layers.Dense(HIDDEN_UNITS, activation="relu")(tidy)])
    logits = keras.layers.Dense(game.num_distinct_actions(), kernel_initializer="zeros")(x)
    value = keras.layers.Dense(1, "tanh", kernel_initializer="zeros")(x)  # no opinions at first
    return keras.Model(board, [logits, value])


class Judge:
    """Asks a network about many positions in one call."""

    def __init__(self, network: keras.Model) -> None:
        spec = tf.TensorSpec(network.input_shape)
        self.call = tf.function(lambda x: network(x)).get_concrete_function(spec)

    def __call__(self, nodes: list[Node]) -> list[float]:
        """Give each node its priors and first guesses at Q, and return each one's v."""
        logits, values = (x.numpy() for x in self.call(planes([n.position for n in nodes])))
        verdicts: list[float] = finite("a value", values)[:, 0].tolist()
        for node, row, value in zip(nodes, logits.tolist(), verdicts, strict=True):
            legal = [row[move] for move in node.moves]
            top = max(legal)
            weights = [math.exp(logit - top) for logit in legal]  # a softmax that cannot overflow
            total = sum(weights)
            node.priors, node.means = [weight / total for weight in weights], [value] * len(legal)
        return verdicts


# %% [markdown]
# ## Looking ahead
#
# **Monte Carlo tree search** grows a tree of positions from the present one, the **root**. For each
# move out of each position it keeps a count of visits, N, and the mean Q of the verdicts that were
# found beyond it. One **simulation** has three parts:
#
# 1. **Descend** from the root, always by the move with the highest score, for whoever is moving:
#
#        score = Q + C_PUCT · P · √(1 + Σ N) / (1 + N)
#
#    The second term favours moves that the network likes and that we have hardly tried. It fades as
#    N grows, so evidence takes over from the hunch. This rule is called **PUCT**. Until a move has
#    been tried, its Q is the position's own v.
# 2. **Expand.** On reaching a position that is not yet in the tree, add it, and ask the network for
#    its P and v. If the game is over there, v is the true outcome.
# 3. **Back up.** Count v into Q for each move on the way down, with the sign of the player who made
#    that move.
#
# Good moves get visited again and again, so the root's visit counts are the search's answer.
#
#     root, us to move ──┬── N = 1
#                        ├── N = 6, them to move ──┬── N = 4 ── new: v = 0.4 for us, who move here
#                        └── N = 2                 └── N = 1
#
# In that simulation, 0.4 is counted into our move's Q at the root, and −0.4 into their reply's.
#
# ## Knowing for certain
#
# The papers search about a thousand positions for a move, and averages are all they need. We search
# a few, and then averages mislead: a position with one good move and six that lose at once looks
# bad, until the good one has been visited many times. So we also keep track of **proofs**.
#
# A position is proven if the game is over, if one of its moves is a proven win, or if all of its
# moves are proven. It is then worth its best move, and needs no more searching. A move that is a
# proven loss is struck out: it is not tried again, and its loss does not count against the
# position, since nobody would play it. We check each new position for a move that wins at once,
# which proves it without asking the network.


# %%
class Node:
    """A position in the tree, and the statistics of the moves out of it."""

    def __init__(self, position: Position) -> None:
        self.position = position
        self.player = max(0, position.current_player())  # a finished game's player is below 0
        self.moves = [] if is_over(position) else position.legal_actions()
        self.proof = None if self.moves else outcome(position, self.player)  # its worth, if known
        # Plain lists, which for a handful of moves are quicker than NumPy.
        self.priors: list[float] = []  # P; empty until a judge has seen the position
        self.visits, self.means = [0] * len(self.moves), [0.0] * len(self.moves)  # N and Q
        self.children: dict[int, Node] = {}  # by a move's place in `moves`
        self.proven: dict[int, float] = {}  # the true worth of the moves that have a proof

    def can_win_at_once(self) -> bool:
        return bool(self.moves) and can_win_at_once(self.position)

    def most_promising(self) -> int:
        """Return the place of the move with the highest score."""
        scale = C_PUCT * math.sqrt(1 + sum(self.visits))
        statistics = zip(self.means, self.priors, self.visits, strict=True)
        scores = [q + scale * p / (1 + n) for q, p, n in statistics]
        for i, value in self.proven.items():
            if value < 0:
                scores[i] = -math.inf  # struck out
        return scores.index(max(scores))

    def counts(self) -> list[int]:
        """Return the search's answer: the visits, without moves that are proven to be worse."""
        worth = [self.proven.get(i, 0.0) for i in range(len(self.moves))]
        sound = np.equal(worth, max(worth))  # a move without a proof counts as a draw
        counts = np.where(sound, self.visits, 0)
        if not counts.any():  # nothing to go by but the network's hunch
            counts[np.where(sound, self.priors, -1).argmax()] = 1
        return list(counts.tolist())

    def choice(self) -> tuple[int, float]:
        """Return the most visited move and its Q, which also breaks a tie."""
        counts = self.counts()
        i = max(range(len(self.moves)), key=lambda i: (counts[i], self.means[i], i))
        return self.moves[i], self.proven.get(i, self.means[i])


# %% [markdown]
# Now the ways down and up. A **path** is a list of nodes, each with the place in its `moves` of the
# move that we took. Keeping a mean needs no list of the values: after the Nth, it moves 1/N of the
# way towards the newest.


# %% exercise="back_up"
def descend_tree(node: Node, first: int | None = None) -> tuple[list[tuple[Node, int]], Node]:
    """Return the choices on the way down, and the new or proven position at the bottom."""
    path: list[tuple[Node, int]] = []
    while node.priors and node.proof is None:
        i = node.most_promising() if path or first is None else first  # a caller may pick the first
        path.append((node, i))
        if i not in node.children:
            child = node.children[i] = Node(node.position.child(node.moves[i]))
            if child.can_win_at_once():
                child.proof = 1.0
        node = node.children[i]
    return path, node


def back_up(path: list[tuple[Node, int]], value: float, player: int) -> None:
    """Count in a value that belongs to `player`. In some games, one may move twice in a row."""
    for node, i in path:
        node.visits[i] += 1
        mine = value if node.player == player else -value
        node.means[i] += (mine - node.means[i]) / node.visits[i]


def back_up_proof(path: list[tuple[Node, int]], proof: float, player: int) -> None:
    """Carry a proof upwards for as long as it proves things, and count it in above there."""
    while path:
        node, i = path.pop()
        if node.player != player:
            proof, player = -proof, node.player
        node.proven[i] = node.means[i] = proof
        node.visits[i] += 1
        if proof <= 0 and len(node.proven) < len(node.moves):  # another move may yet be better
            if proof == 0:  # a draw counts like any verdict, but a loss is only struck out
                back_up(path, proof, player)
            return
        proof = node.proof = max(node.proven.values())


# %% [markdown]
# ## The whole search
#
# A call into TensorFlow costs more than the arithmetic for one position. So we search many
# games side by side, and gather one new position from each tree for every call.
#
# In self-play, a move that the network has written off would never be looked at again. The papers'
# cure is to mix random **root noise** into the root's priors; ours comes in the next section. The
# noise is from a Dirichlet distribution, which gives random shares that sum to 1. The more legal
# moves there are, the more of it lands on a few.


# %%
def simulate(judge: Judge, descents: list[tuple[list[tuple[Node, int]], Node]]) -> None:
    """Finish one simulation in each tree: judge the position at the bottom, and back that up."""
    paths, leaves = [], []
    for path, leaf in descents:
        if leaf.proof is not None:
            back_up_proof(path, leaf.proof, leaf.player)
        else:
            paths.append(path)
            leaves.append(leaf)
    values = judge(leaves) if leaves else []  # the one call for all the trees
    for path, leaf, value in zip(paths, leaves, values, strict=True):
        back_up(path, value, leaf.player)


def search(
    judge: Judge, positions: list[Position], simulations: int, noise: Any = None
) -> list[Node]:
    """Return a searched root for each position. `noise` is a random generator, or None."""
    roots = [Node(position) for position in positions]
    judge(roots)
    if noise:
        for root in roots:
            shares = noise.dirichlet([min(1.0, 10 / len(root.moves))] * len(root.moves))
            mixed = (1 - NOISE_SHARE) * np.array(root.priors) + NOISE_SHARE * shares
            root.priors = mixed.tolist()
    for _ in range(simulations):
        simulate(judge, [descend_tree(root) for root in roots])
    return roots


# %% [markdown]
# Search improves on even an untrained network. In Connect Four, x has three in column 2, and o is
# to move. The network's hunch is spread over all the columns. The search proves that six of them
# lose, and gives its whole answer to the block. (Another game gets the position from above.)

# %%
if IN_NOTEBOOK:
    threat = early
    if GAME == "connect_four":
        threat = load_game().new_initial_state()
        for column in 2, 0, 2, 0, 2:
            threat = threat.child(column)
    print(threat)
    untrained = Judge(build_network(load_game()))
    (tree,) = search(untrained, [threat], simulations=40)
    places, answer = np.arange(len(tree.moves)), np.divide(tree.counts(), sum(tree.counts()))
    plt.figure(figsize=(6, 2.5), layout="constrained")
    plt.bar(places - 0.2, tree.priors, width=0.4, label="the network's hunch")
    plt.bar(places + 0.2, answer, width=0.4, label="the search's answer")
    plt.gca().set(xlabel="legal move", ylabel="share")
    plt.legend()
    plt.show()


# %% [markdown]
# ## Making the most of sixteen simulations
#
# Self-play needs many games, so each move gets only a few simulations. Then visit counts are a poor
# thing to learn from. PUCT spends most of them on the move that the network already likes, and the
# counts do little more than repeat the hunch. **Gumbel search** (Danihelka et al., "Policy
# improvement by planning with Gumbel", 2022) changes the root in two ways. Below it, PUCT goes on.
#
# **The answer comes from Q.** The improved policy is the hunch, tilted towards what was found:
#
#     π = softmax(log P + Q_WEIGHT · Q)
#
# (From here on, π is this answer, and the network's own policy is P.) With a weight of 5, a move
# that is better by 0.2 gains a factor of e, however few visits it had. A move that was not tried is
# taken to be typical: it gets the mean Q of all those that were, weighted by P.
#
# **The simulations go to a knockout.** Add g = −log(−log u) to each log P, with u a random number
# between 0 and 1. This is Gumbel's distribution, and it has a handy property: the largest sum is a
# fair draw from P, and the four largest are four different draws. These `CANDIDATES` take turns at
# the first round's simulations. The better half, by g + log π, share the next round's, and so on.
# This is **sequential halving**:
#
#     4 candidates, 2 visits each ──► 2 candidates, 4 more each ──► the move
#
# A move that is no candidate goes unseen, even if it would win at once; g gives it another chance
# in another game. The same g counts in every round, so the winner is nearly a draw from π, and
# exploring needs no other noise. `TEMPERATURE` (no relation to SAC's) scales g, and once a game is
# `TEMPERATURE_MOVES` long, g is 0 and the top move wins. The paper differs a little: its weight
# on Q grows with the visits, and it never lets a beaten candidate back into the ranking.


# %%
def improved_logits(root: Node) -> np.ndarray:
    """Return log π, but for a constant. A move that is proven to be worse gets −∞."""
    p, q, tried = np.array(root.priors) + 1e-12, np.array(root.means), np.array(root.visits) > 0
    if tried.any():
        q[~tried] = p[tried] @ q[tried] / p[tried].sum()
    worth = [root.proven.get(i, 0.0) for i in range(len(p))]
    return np.where(np.equal(worth, max(worth)), np.log(p) + Q_WEIGHT * q, -np.inf)


def ranking(root: Node, g: np.ndarray | float) -> list[int]:
    """Return the moves' places, best first. Those that were tried come before the others."""
    scores = (g + improved_logits(root)).tolist()
    keys = [(s > -math.inf, n > 0, s) for s, n in zip(scores, root.visits, strict=True)]
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=True)


def gumbel_search(
    judge: Judge, positions: list[Position], simulations: int, rng: np.random.Generator
) -> list[tuple[Node, int]]:
    """Return a searched root for each position, and the move that won its knockout."""
    roots = search(judge, positions, 0)
    heat = [TEMPERATURE * (position.move_number() < TEMPERATURE_MOVES) for position in positions]
    draws = [rng.gumbel(0, t, len(root.moves)) for root, t in zip(roots, heat, strict=True)]
    rounds = max(1, math.ceil(math.log2(CANDIDATES)))
    for number, turns in enumerate(np.array_split(range(simulations), rounds)):
        left, rankings = math.ceil(CANDIDATES / 2**number), list(map(ranking, roots, draws))
        for _ in turns:
            descents = []
            for root, ranked in zip(roots, rankings, strict=True):
                if root.proof is None:  # a candidate that is proven makes way for the next
                    candidates = [i for i in ranked if i not in root.proven][:left]
                    least_tried = min(candidates, key=root.visits.__getitem__)
                    descents.append(descend_tree(root, least_tried))
            simulate(judge, descents)
    return [(root, root.moves[ranking(root, g)[0]]) for root, g in zip(roots, draws, strict=True)]


def improved_policy(root: Node) -> np.ndarray:
    logits = improved_logits(root)
    weights = np.exp(logits - logits.max())
    return np.asarray(weights / weights.sum())


# %% [markdown]
# Suppose that the hunch favours the first move, and that a few visits have found the second to be
# better. The visits still point to the first. π does not.

# %%
if IN_NOTEBOOK:
    doubted = Node(early)
    doubted.priors, doubted.visits, doubted.means = [0.7, 0.2, 0.1], [10, 5, 1], [0.0, 0.4, -0.2]
    print("the hunch ", np.array(doubted.priors))
    print("the visits", (np.array(doubted.visits) / 16).round(2))
    print("π         ", improved_policy(doubted).round(2))


# %% [markdown]
# ## The first role: self-play
#
# The best network so far plays both sides. With `CANDIDATES = 0` it does so in the AlphaZero
# papers' way: PUCT with root noise, and a move drawn in proportion to N^(1 / `TEMPERATURE`). Unlike
# the papers, we open with random moves. A good player never meets the positions that a bad opponent
# leads it into, and with so few games it would not learn them otherwise.
#
# A finished game leaves a **record**: all its moves, and for each one that was searched, the
# visits, π, and the Q of π's favourite move. That is all that there is to learn from.


# %%
def pick_move(root: Node, rng: np.random.Generator) -> int:
    """Draw a move by its visits, or later in the game take the top one."""
    if TEMPERATURE == 0 or root.position.move_number() >= TEMPERATURE_MOVES:
        return root.choice()[0]
    weights = np.divide(root.counts(), max(root.counts())) ** (1 / TEMPERATURE)
    return int(rng.choice(root.moves, p=weights / weights.sum()))


def _findings(root: Node) -> dict[str, Any]:
    if not CANDIDATES:
        return {"visits": root.counts(), "q": round(root.choice()[1], 3)}
    q, pi = root.means[ranking(root, 0.0)[0]], improved_policy(root)
    return {"visits": root.counts(), "q": round(q, 3), "pi": pi.round(6).tolist()}


def self_play(game: Any, judge: Judge, rng: np.random.Generator) -> Iterator[list[dict[str, Any]]]:
    """Make one move in each of N_GAMES games, yield the ones that it finished, and so on."""
    positions = [random_opening(game, rng) for _ in range(N_GAMES)]
    searches: list[list[Any]] = [[] for _ in positions]  # none for the random moves
    while True:
        finished = []
        if CANDIDATES:
            choices = gumbel_search(judge, positions, SIMULATIONS, rng)
        else:
            choices = [(r, pick_move(r, rng)) for r in search(judge, positions, SIMULATIONS, rng)]
        for i, (root, move) in enumerate(choices):
            searches[i].append(_findings(root))
            positions[i] = root.position.child(move)
            if is_over(positions[i]):  # a new game takes its place, so every batch is full
                record = {"moves": positions[i].history(), "searches": searches[i]}
                finished.append({"format": 1, "game": GAME, **record})
                positions[i], searches[i] = random_opening(game, rng), []
        yield finished


# %% [markdown]
# ## The second role: the trainer
#
# The trainer is this lesson's learner. It replays each record, and keeps the latest positions in
# a buffer. Each comes with two targets. The search's answer is the policy π that we wish P had
# been; in the papers' way, that is the visits' shares. The value's target y is, in the papers, the
# outcome z for the player who was to move. Draws count like any other game: z = 0 is something to
# learn too.
#
#     loss = mean((v − y)²) − mean(Σ π · log P) + WEIGHT_DECAY · Σ weights²
#
# This is plain supervised learning, with no policy gradient: all the improvement comes from the
# search.
#
# The papers had millions of games. With thousands, we must make more of each. An outcome is a noisy
# verdict on a position twenty moves before it, so our y is mostly the search's Q for its best move
# (`SEARCH_SHARE`), and only partly z. And in Connect Four, a position seen in a mirror is just as
# good an example, so we flip half of each batch.


# %%
Example = tuple[np.ndarray, list[int], np.ndarray, float]  # planes, legal moves, π, y


def examples_from(game: Any, record: dict[str, Any]) -> list[Example]:
    """Replay a finished game, and return an example for each position that was searched."""
    positions = [game.new_initial_state()]
    for move in record["moves"]:
        positions.append(positions[-1].child(move))
    last = positions.pop()
    positions = positions[-len(record["searches"]) :]  # without the random opening
    examples = []
    for position, seen, found in zip(positions, planes(positions), record["searches"], strict=True):
        pi = np.array(found.get("pi", found["visits"]), float)
        moves_left = last.move_number() - position.move_number() - 1
        z = GAMMA**moves_left * outcome(last, position.current_player())  # for whoever is to move
        y = z + SEARCH_SHARE * (found["q"] - z)
        examples.append((seen, position.legal_actions(), pi / pi.sum(), y))
    return examples


def make_batch(examples: list[Example], choices: int) -> list[np.ndarray]:
    """Return planes, the mask of legal moves, π and y."""
    boards, moves, shares, targets = zip(*examples, strict=True)
    seen = np.stack(boards)
    legal, pi = np.zeros((2, len(examples), choices), np.float32)
    for i in range(len(examples)):
        legal[i, moves[i]], pi[i, moves[i]] = 1, shares[i]
    if GAME == "connect_four":  # mirror every other example: its board, and its moves with it
        seen[::2], legal[::2], pi[::2] = seen[::2, :, ::-1], legal[::2, ::-1], pi[::2, ::-1]
    return [seen, legal, pi, np.array(targets, np.float32)]


# %% [markdown]
# The last moves of a game, as the trainer sees them. To be quick, we play at random and search each
# position afterwards. z changes sign from row to row, since each row belongs to whoever is to move.
# Random players miss wins, so the search's Q often disagrees with it, and y lies between the two.

# %%
if IN_NOTEBOOK:
    dice, stages = np.random.default_rng(SEED), [load_game().new_initial_state()]
    while not is_over(stages[-1]):
        stages.append(stages[-1].child(dice.choice(stages[-1].legal_actions())))
    finale, trees = stages[-1], search(untrained, stages[-7:-1], simulations=40)
    specimen = {"moves": finale.history(), "searches": [_findings(tree) for tree in trees]}
    print(finale)
    for tree, example in zip(trees, examples_from(load_game(), specimen), strict=True):
        pi, y = example[2:]  # the rest is the planes and the legal moves
        z, q = outcome(finale, tree.player), _findings(tree)["q"]
        print(f"z = {z:+.0f}   Q = {q:+.2f}   y = {y:+.2f}   π = {pi.round(2)}")


# %% [markdown]
# ### A learning rate that steers itself
#
# As in PPO, we watch the KL divergence between the policy before an update and after it. The
# learning rate's multiplier goes down if the policy moved too far, and up if it hardly moved. An
# update may take several `PASSES` over its batch, which stop early beyond four times `KL_TARGET`.
#
# Large steps learn quickly, but each batch's noise keeps jostling the weights. So in the last part
# of the run we slow the **pace** from 1 towards 0, and the network settles. The KL grows with the
# square of a step, so we steer towards `KL_TARGET` · pace², until the multiplier is at its floor.
#
# To judge the value we log the **explained variance**, 1 − var(y − v) / var(y). It is 1 if v
# matches every target, and 0 if it does no better than a constant.


# %% exercise="explained_variance"
def adapted_multiplier(multiplier: float, kl: float) -> float:
    if kl > 2 * KL_TARGET:
        return max(multiplier / 1.5, 0.1)
    if kl < KL_TARGET / 2:
        return min(multiplier * 1.5, 10.0)
    return multiplier


def explained_variance(values: np.ndarray, targets: np.ndarray) -> float:
    return float(1 - np.var(targets - values) / np.var(targets)) if np.var(targets) else 0.0


# %% [markdown]
# The learner has two networks. One learns from every batch. The other, its `policy`, is the best so
# far: it plays the games, and changes only when it is beaten in the arena, below.
#
# Masking is a subtraction. Take 10⁹ from an illegal move's logit, and the softmax gives it nothing,
# so the network need not spend any effort on learning the rules.


# %%
class Learner:
    """The network that learns, the best so far, the buffer, and the update rule."""

    def __init__(self, game: Any, build: Callable[[Any], keras.Model] | None = None) -> None:
        keras.utils.set_random_seed(SEED)
        self.game, self.network = game, (build or build_network)(game)
        self.policy = keras.models.clone_model(self.network)  # the best so far
        self.policy.set_weights(self.network.get_weights())
        self.optimizer = keras.optimizers.Adam(LEARNING_RATE)  # it also stores the rate in use
        self.optimizer.build(self.network.trainable_variables)
        self.buffer: collections.deque[Example] = collections.deque(maxlen=BUFFER_SIZE)
        # What a checkpoint must hold. The buffer is rebuilt from the games' records.
        self.saved = {"network": self.network, "best": self.policy, "optimizer": self.optimizer}
        self.gain, self.ratings = 0.0, list[list[float]]()  # the arena's, below: [step, rating]
        self.saved["ratings"] = self.ratings
        self.challenger, self.champion = Judge(self.network), Judge(self.policy)
        self.compiled_step = tf.function(self.step)
        self.compiled_answers = tf.function(self.answers)

    def answers(self, seen: tf.Tensor, legal: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return log P, in which illegal moves get no probability, and v."""
        logits, values = self.network(seen)
        return tf.nn.log_softmax(logits - 1e9 * (1 - legal)), values[:, 0]

    def step(self, batch: list[tf.Tensor]) -> tuple[tf.Tensor, ...]:
        """Take one gradient step. Return log P, v and the two losses, all from before it."""
        seen, legal, pi, y = batch
        weights = self.network.trainable_variables
        with tf.GradientTape() as tape:
            log_p, values = self.answers(seen, legal)
            value_loss = tf.reduce_mean(tf.square(values - y))
            policy_loss = -tf.reduce_mean(tf.reduce_sum(pi * log_p, axis=1))
            size = tf.add_n([tf.reduce_sum(tf.square(w)) for w in weights])
            total = value_loss + policy_loss + WEIGHT_DECAY * size
        self.optimizer.apply(tape.gradient(total, weights), weights)
        return log_p, values, value_loss, policy_loss

    def update(self, rng: np.random.Generator, pace: float = 1.0) -> dict[str, Any]:
        """Take up to PASSES steps on one batch, and steer the learning rate."""
        examples = [self.buffer[i] for i in rng.integers(len(self.buffer), size=BATCH_SIZE)]
        batch = make_batch(examples, self.game.num_distinct_actions())
        seen, legal, _, y = batch
        old, old_values, value_loss, policy_loss = map(np.asarray, self.compiled_step(batch))
        for passes in range(1, PASSES + 1):  # the first pass is done: see how far it moved P
            new, values = map(np.asarray, self.compiled_answers(seen, legal))
            kl = float(np.sum(legal * np.exp(old) * (old - new), axis=1).mean())
            if kl > 4 * KL_TARGET or passes == PASSES:
                break
            self.compiled_step(batch)
        multiplier = float(self.optimizer.learning_rate) / LEARNING_RATE
        multiplier = adapted_multiplier(multiplier, kl / pace**2)
        self.optimizer.learning_rate.assign(LEARNING_RATE * multiplier)
        return {
            "value_loss": float(value_loss),
            "policy_loss": float(policy_loss),
            "entropy": -np.sum(np.exp(new) * new, axis=1).mean(),
            "kl": kl,
            "passes": passes,
            "multiplier": multiplier,
            "explained_variance_before": explained_variance(old_values, y),
            "explained_variance_after": explained_variance(values, y),
        }


# %% [markdown]
# ## The arena
#
# A lower loss does not make a stronger player. It may only mean duller games. So the trainer now
# and then holds a match, and the network that is learning becomes the best only if it beats the
# best. (This comes from the 2017 paper. The later one does without.) Each random opening is played
# twice, with the colours swapped, so that neither has the luck.


# %%
Player = Any  # a function from a list of positions to a move for each


def searcher(judge: Judge, simulations: int) -> Player:
    return lambda positions: [root.choice()[0] for root in search(judge, positions, simulations)]


def match(ours: Player, theirs: Player, positions: list[Position]) -> list[tuple[float, int]]:
    """Play on from each position, as player 0, 1, 0, 1 and so on. Return points and lengths."""
    while playing := [i for i, position in enumerate(positions) if not is_over(position)]:
        our_turn = [i for i in playing if positions[i].current_player() == i % 2]
        # We move until every game is waiting for them, so that each side gets large batches.
        player, games = (ours, our_turn) if our_turn else (theirs, playing)
        for i, move in zip(games, player([positions[i] for i in games]), strict=True):
            positions[i] = positions[i].child(move)
    points = [(1 + outcome(end, i % 2)) / 2 for i, end in enumerate(positions)]  # 0, 0.5 or 1
    return list(zip(points, [end.move_number() for end in positions], strict=True))


def duel(agent: Learner, simulations: int, rng: np.random.Generator) -> float:
    """Return the challenger's share of the points against the champion."""
    openings = [random_opening(agent.game, rng) for _ in range(ARENA_GAMES // 2)]
    players = [searcher(judge, simulations) for judge in (agent.challenger, agent.champion)]
    results = match(players[0], players[1], [p for p in openings for _ in range(2)])
    return float(np.mean([points for points, _ in results]))


# %% [markdown]
# The same matches tell us how far we have come. Chess's **Elo rating** turns a share p of the
# points into a gap between two players. Each new champion stands that far above the last:
#
#     gap = 400 · log₁₀(p / (1 − p))          so 64% is 100, and 50% is 0
#
# This yardstick grows with the player, on any game. But we must not use the match that won the
# title. We keep only the winners of those, so even pure luck would add up to a steady climb. So the
# two play again, from new openings, and without search, so that the networks alone are rated.


# %% exercise="elo_gap"
def elo_gap(share: float) -> float:
    """A clean sweep would be worth infinitely much, so `share` is kept from 0.01 to 0.99."""
    p = min(max(share, 0.01), 0.99)
    return 400 * math.log10(p / (1 - p))


# %%
def arena(agent: Learner, rng: np.random.Generator) -> float:
    """Return the challenger's share of the points. With more than half, it takes the title."""
    share, agent.gain = duel(agent, ARENA_SIMULATIONS, rng), 0.0
    if share > 0.5:
        agent.gain = elo_gap(duel(agent, 0, rng))
        agent.policy.set_weights(agent.network.get_weights())
    return share


# %% [markdown]
# ## Evaluation
#
# A rating says only that we beat our own past. To know how good that is, we also play a fixed
# opponent: OpenSpiel's own tree search, which has no network, and rates a position by playing it
# out at random. A win is 1 point and a draw is half. To the housekeeping, a game is an episode like
# any other, whose only reward is those points, at its last move.


# %% shared="scores"
_TEST_SEED = 1_000_000  # the final test starts from here, and evaluations from 0


class _Episode(NamedTuple):
    seed: int
    rewards: list[float]
    last_observation: np.ndarray
    truncated: bool
    last_info: dict[str, Any]


class _Scores(dict[str, float]):
    """The mean and the spread of some episodes' returns, and the episodes themselves."""

    def __init__(self, episodes: list[_Episode]) -> None:
        self.episodes = sorted(episodes, key=lambda episode: episode.seed)
        returns = [sum(episode.rewards) for episode in self.episodes]
        super().__init__(mean_return=float(np.mean(returns)), std_return=float(np.std(returns)))


# %%
def _fixed_opponent(game: Any, seed: int) -> Player:
    import pyspiel

    rollouts = pyspiel.RandomRolloutEvaluator(1, seed)
    curiosity, megabytes, proofs, verbose = 2.0, 1_000, True, False
    bot = pyspiel.MCTSBot(
        game, rollouts, curiosity, OPPONENT_ROLLOUTS, megabytes, proofs, seed, verbose
    )
    return lambda positions: map(bot.step, positions)


def _as_episode(seed: int, points: float, end: Position) -> _Episode:
    rewards = [0.0] * (end.move_number() - 1) + [points]
    cut = not end.is_terminal()  # it was called a draw at MAX_EPISODE_STEPS
    nothing = np.zeros(1)  # a finished game has nobody to move, and so no planes
    return _Episode(seed, rewards, nothing, cut, {"cut_by_the_lesson": True} if cut else {})


def evaluate(policy: keras.Model, seeds: range) -> dict[str, float]:
    """Play one game for each seed against the fixed opponent, taking each side in turn."""
    game, player = load_game(), searcher(Judge(policy), PLAY_SIMULATIONS)
    opponent = _fixed_opponent(game, (SEED + seeds.start) % 2**31)
    games = [game.new_initial_state() for _ in seeds]  # `match` keeps this list up to date
    delay = 0 if seeds.start >= _TEST_SEED else 5  # an evaluation shows its bar only if it is slow
    with tqdm(desc="Testing", total=len(games), ascii=True, delay=delay, miniters=0) as bar:

        def ours(positions: list[Position]) -> Any:
            bar.update(sum(map(is_over, games)) - bar.n)
            return player(positions)

        points = [share for share, _ in match(ours, opponent, games)]
        bar.update(len(games) - bar.n)
    return _Scores(list(map(_as_episode, seeds, points, games)))


# %% [markdown]
# ## The training loop
#
# The trainer takes in one game at a time. A "step" is one position taken in, so waiting for games
# costs none of the budget. Every `STEPS_PER_UPDATE` positions pay for one update, however fast they
# arrive, so more machines make a run shorter without changing how much it learns from each game.


# %%
def pace_at(step: int) -> float:
    """Return 1 until the run's last SETTLING_SHARE, and then fall in a straight line."""
    left = 1 - step / TOTAL_STEPS
    return min(max(left / SETTLING_SHARE, 0.01), 1.0) if SETTLING_SHARE else 1.0


def learn_from(examples: list[Example], agent: Learner, run: Run) -> None:
    """Count one game, make the updates that it pays for, and hold a match if one is due."""
    before, run.step = run.step, run.step + len(examples)
    agent.ratings[:] = agent.ratings or [[before, 0.0]]
    agent.buffer.extend(examples)
    run.log(game_length=len(examples))
    if len(agent.buffer) >= min(4 * BATCH_SIZE, BUFFER_SIZE):  # fewer would be learned by heart
        for _ in range(run.step // STEPS_PER_UPDATE - before // STEPS_PER_UPDATE):
            run.log(**agent.update(run.rng, pace_at(run.step)))
    if run.step // ARENA_EVERY > before // ARENA_EVERY or run.step >= TOTAL_STEPS:
        share = arena(agent, run.rng)
        agent.ratings.append([run.step, agent.ratings[-1][1] + agent.gain])
        run.log(arena_share=share, rating=agent.ratings[-1][1])
        run.save()  # self-play finds the best network in policy.keras


# %% [markdown]
# ## How the roles meet
#
# Searching costs far more than learning, so we want many self-players for one trainer. They need
# very little from each other, and a slightly old network does no harm. So they meet only in the run
# folder:
#
#     self-play ──┬──► games/, a file for each record ──► the trainer
#     self-play ──┘                                           │
#         ▲                                                   │
#         └─────────── policy.keras, the best network ◄───────┘
#
# A file is written under a hidden name and then renamed, so it is either all there or not there at
# all. Any process on any machine that can see the folder may join in, and may be killed without
# warning. The checkpoint lists the files that it has counted. After a crash, the trainer refills
# its buffer from those, and takes the others in as new. No game is ever deleted.
#
# With enough machines, games arrive faster than the trainer can use them, and it would spend its
# budget on those of an old network. So when it is 500 games behind, it leaves a note for self-play
# to wait.
#
# With `--role all`, the trainer starts its own self-play processes, and replaces any that is
# killed. As in lesson 9, they watch their parent, so that they cannot outlive it. There is a third
# role too: `--role play` draws the board, and lets you take on the best network with a full search.
#
# All that is files and processes, so its code is at the end of the housekeeping. There,
# `be_self_player` writes what `self_play` yields, and `train` hands each new game to `learn_from`.


# %% [markdown] shared="housekeeping"
# ## Housekeeping (safe to skip)
#
# Flags, range checks, the run folder and the plot. There is no reinforcement learning from here to
# "Run it". In a notebook, run these cells and move on.
# %% shared="housekeeping imports"
import argparse
import json
import re
import shlex
import signal
import sqlite3
import sys
import time
import traceback


# %% shared="constants"
def constants() -> dict[str, Any]:
    """Return every constant that can be a flag."""
    kinds = "int", "float", "float | None", "bool", "str", "dict[str, Any]"
    return {n: globals()[n] for n, kind in __annotations__.items() if n.isupper() and kind in kinds}


# %% shared="console"
class _Console:
    """Stands before stdout or stderr, so that a closed terminal or pipe cannot end the run."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            print(text, end="", file=self.stream, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)


# %% shared="flag values"
# Read a flag's value, and check its range.
def flag(name: str) -> str:
    return "--" + name.lower().replace("_", "-")


def convert(name: str, value: Any) -> Any:
    """Give a flag's text, or an edited constant, the type in its annotation."""
    kind, word = __annotations__[name], str(value).lower()
    if kind == "str":
        return str(value or "")
    if kind == "bool" and word in ("true", "false"):
        return word == "true"
    if kind == "float | None" and word == "none":
        return None
    with contextlib.suppress(TypeError, ValueError):
        if kind.startswith("dict"):
            return {**json.loads(value if isinstance(value, str) else json.dumps(value))}
        if kind.startswith("float") and np.isfinite(float(value)):
            return float(value)
        if kind == "int" and float(value).is_integer():
            return int(float(value))
    raise Stop(f"{flag(name)} must be a valid {kind.replace('dict', 'JSON dict')}, not {value!r}.")


def require_between(low: float, high: float, *names: str) -> None:
    for name in names:
        require(low <= globals()[name] <= high, f"{flag(name)} must be from {low:,} to {high:,}.")


def _check_common_settings(given: dict[str, Any]) -> None:
    require_between(0, 1, "GAMMA")
    require_between(0, 10**9, "SEED", "CHECKPOINT_SECONDS")
    require_between(1, 10**12, "TOTAL_STEPS", "MAX_EPISODE_STEPS", "EVAL_EVERY")
    require_between(0, 10_000, "EVAL_EPISODES")
    counts = "MOVING_AVERAGE_EPISODES", "EVAL_ENVS", "FINAL_EPISODES"
    require_between(1, 10_000, *(name for name in counts if name in given))
    can_stop = given["EVAL_EPISODES"] or given["STOP_AT_RETURN"] is None
    require(can_stop, "--stop-at-return needs evaluations. Raise --eval-episodes.")


# %% shared="require_memory"
def require_memory(size: int, cure: str = "Lower --buffer-size.") -> None:
    """Refuse now: NumPy takes memory only as it is written, so we would fail hours from now."""
    known = os.name == "posix"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 128e9
    require(size < 0.8 * memory, f"That needs {size / 1e9:,.0f} GB of memory. {cure}")


# %%
def check_settings() -> None:
    """Refuse values that make no sense."""
    _check_common_settings(constants())
    require_between(0, 1, "NOISE_SHARE", "SEARCH_SHARE", "SETTLING_SHARE", "WEIGHT_DECAY")
    require_between(1e-9, 1, "LEARNING_RATE", "KL_TARGET")
    require_between(0, 10_000, "C_PUCT", "TEMPERATURE", "TEMPERATURE_MOVES")
    require_between(0, 10**6, "RANDOM_MOVES", "CANDIDATES", "Q_WEIGHT")
    require_between(1, 10**6, "SIMULATIONS")
    require_between(0, 10**6, "ARENA_SIMULATIONS", "PLAY_SIMULATIONS")
    require_between(2, 10**6, "OPPONENT_ROLLOUTS", "ARENA_GAMES")
    require_between(1, 256, "N_WORKERS")
    require_between(2, 10_000, "FILTERS")
    require_between(1, 10_000, "N_GAMES", "HIDDEN_UNITS", "BATCH_SIZE", "PASSES", "FINAL_GAMES")
    require_between(1, 10**12, "STEPS_PER_UPDATE", "ARENA_EVERY", "BUFFER_SIZE")
    roles = "all", "trainer", "self-play", "play"
    require(ROLE in roles, f"--role must be one of {', '.join(roles)}.")
    require(RUN_DIR or ROLE in roles[:2], f"--role {ROLE} needs the trainer's --run-dir.")


def _check_sizes(game: Any) -> None:
    """Refuse what cannot fit. The sizes are rough counts of bytes."""
    board = planes([game.new_initial_state()])[0]
    squares, choices = board[..., 0].size, game.num_distinct_actions()
    require_memory(min(BUFFER_SIZE, TOTAL_STEPS) * (board.nbytes + 400))
    batch = BATCH_SIZE * 16 * (3 * squares * FILTERS + choices)
    weights = 30 * (16 * FILTERS**2 + (squares * FILTERS + choices + HIDDEN_UNITS) * HIDDEN_UNITS)
    require_memory(batch + weights, "Lower --batch-size, --filters or --hidden-units.")
    node = 1_000  # each simulation adds one to each game's tree
    if ROLE == "all":
        players = 1 if IN_NOTEBOOK else N_WORKERS
        cure = "Lower --n-workers, --n-games or --simulations."
        require_memory(players * (300_000_000 + N_GAMES * SIMULATIONS * node), cure)
    cure = "Lower --arena-games or --arena-simulations."
    require_memory(ARENA_GAMES // 2 * ARENA_SIMULATIONS * node, cure)
    cure = "Lower --play-simulations, --eval-episodes or --final-games."
    require_memory(max(EVAL_EPISODES, FINAL_GAMES) * PLAY_SIMULATIONS * node, cure)


# %% shared="launch"
# Let flags override the constants, and start the lesson.
def _in_kernel() -> bool:
    """Say whether this is a notebook, or a module that a notebook has imported."""
    return IN_NOTEBOOK or "get_ipython" in vars(sys.modules["__main__"])


def _source() -> str:
    """Return the lesson's code: its file, or those of a notebook's cells that define something."""
    if "In" not in globals():
        return Path(__file__).read_text("utf-8")
    cells = [cell for cell in globals()["In"] if re.search(r"(?m)^(def|class|[A-Z_]+:) ", cell)]
    return "".join(f"# %%\n{cell}\n" for cell in cells)


def launch(
    lesson: Callable[[], None], argv: list[str] | None, check: Callable[[], None] = check_settings
) -> None:
    comments = dict(re.findall(r"(?m)^([A-Z_0-9]+): .*?  # (.*)", _source()))
    parser = argparse.ArgumentParser(usage="%(prog)s [--help] [--FLAG X]", allow_abbrev=False)
    defaults = constants()
    for name, value in defaults.items():
        about = f"{comments.get(name, '')} [{value!r}]".replace("%", "%%")
        bare: dict[str, Any] = {"nargs": "?", "const": True} if isinstance(value, bool) else {}
        parser.add_argument(flag(name), dest=name, default=value, help=about, metavar="X", **bare)
    sys.path.insert(0, os.getcwd())  # so that my_module:Name-v0 is found in the current folder
    streams = sys.stdout, sys.stderr
    try:
        sys.stdout, sys.stderr = map(_Console, streams)
        given = vars(parser.parse_args((argv or []) if _in_kernel() else argv))
        globals().update({name: convert(name, value) for name, value in given.items()})
        check()
        lesson()
    except (Stop, KeyboardInterrupt) as problem:
        if _in_kernel():
            raise
        stop = problem if isinstance(problem, Stop) else Stop("\nStopped. Nothing is undone.", 130)
        parser.exit(stop.args[1] if len(stop.args) > 1 else 2, f"{stop.args[0]}\n")
    finally:
        sys.stdout, sys.stderr = streams
        if _in_kernel():  # there, flags must not outlast a run
            globals().update(defaults)


# %% shared="records"
# What a run knows, and what it has recorded.
class _Lesson(NamedTuple):
    """All that differs between lessons."""

    name: str
    constants: Callable[[], dict[str, Any]]
    evaluate: Callable[[keras.Model, range], dict[str, float]]
    may_change: set[str]  # the constants that may differ when a run goes on
    scales: tuple[str, ...] = ()  # "observations" or "rewards", if it can learn from any size
    keep_best: bool = True  # false saves the last policy, and draws the evaluations' episodes
    words: tuple[str, str, str] = ("environment steps", "return", "training episode")  # x, y, dots
    task: str = "ENV_ID"  # the constant that names it
    on_change: str = ""  # more to say, when a run cannot go on because a constant has changed


class _Evaluation(NamedTuple):
    step: int
    seconds: float
    mean_return: float
    std_return: float


class _Records:
    """Each item of `saved` is a list, or has a list of `variables`."""

    def __init__(self, policy: keras.Model, saved: Any, env_spec: Any, about: _Lesson) -> None:
        self.about, self.given = about, about.constants()
        self.keep_best, self.words, self.task = about.keep_best, about.words, self.given[about.task]
        self.policy, self.best_policy = policy, keras.models.clone_model(policy)
        self.saved = saved | {"best_policy": self.best_policy}
        self.goal = getattr(env_spec, "reward_threshold", None)
        self.step, self.seconds, self.interrupted, self.evaluating = 0, 0.0, 0, False
        self.episodes: list[Any] = []  # each one's number, step, return, length and seconds
        self.evaluations: list[_Evaluation] = []
        self.signals, self.refused = dict[str, list[float]](), set[str]()
        new = f"runs/{about.name}_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(2).hex()}"
        self.folder = Path(self.given["RUN_DIR"] or new).expanduser()
        self.settings: dict[str, Any] = {"format": 1, "lesson": about.name, "constants": self.given}
        self.settings["versions"] = {m.__name__: m.__version__ for m in (tf, keras, gym, np)}
        self.settings["networks"] = {
            name: _layer_names(item) + [list(weight.shape) for weight in item.weights]
            for name, item in saved.items()
            if isinstance(item, keras.Model)
        }


def _layer_names(layer: keras.Layer) -> list[Any]:
    if isinstance(layer, keras.Model):
        return [name for inner in layer.layers for name in _layer_names(inner)]
    names = type(layer).__name__, getattr(getattr(layer, "activation", None), "__name__", None)
    return [name for name in names if name not in (None, "InputLayer")]


# %% shared="saving"
# Write the run folder.
class _Saving(_Records):
    def variables(self) -> dict[str, Any]:
        found = {}
        for name, item in self.saved.items():
            if isinstance(item, list):
                found[f"{name}/0"] = np.frombuffer(json.dumps(item).encode(), np.uint8)
            else:
                found |= {f"{name}/{i}": variable for i, variable in enumerate(item.variables)}
        return found

    def write(self, name: str, save: Callable[[Path], object]) -> None:
        """Write beside the file, then rename, so that a crash leaves the old one or the new."""
        partial, path = self.folder / f".partial.{name}", self.folder / name
        try:
            save(partial)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise Stop(f"Cannot write {path}: {error}", 1) from None
        try:
            os.replace(partial, path)
            self.refused.discard(name)
        except OSError:  # Windows will not replace a file that is open
            if name not in self.refused:
                note = f"Cannot replace {path}. Close it in any other program. Meanwhile, see"
                print(f"\n{note} {partial.name}.", file=sys.stderr)
            self.refused.add(name)

    def write_csv(self, name: str, header: str, rows: list[Any]) -> None:
        self.write(name, lambda p: np.savetxt(p, rows, "%.12g", ",", header=header, comments=""))

    def save(self) -> None:
        if not (self.evaluations and self.keep_best):
            self.best_policy.set_weights(self.policy.get_weights())
        arrays: Any = {key: finite(key, np.asarray(v)) for key, v in self.variables().items()}
        progress = json.dumps([self.step, self.seconds, self.episodes, self.evaluations]).encode()
        self.write("settings.json", lambda p: p.write_text(json.dumps(self.settings, indent=1)))
        self.write("checkpoint.npz", lambda p: np.savez(p, progress=progress, **arrays))
        self.write("policy.keras", self.best_policy.save)
        self.write_csv("episodes.csv", "episode,step,return,length,seconds", self.episodes)
        self.write_csv("evaluations.csv", ",".join(_Evaluation._fields), self.evaluations)
        self.next_save = time.monotonic() + self.given["CHECKPOINT_SECONDS"]


# %% shared="resuming"
# Claim the run folder, and go on with the run that it holds.
class _Resuming(_Saving):
    def open(self, cleanup: contextlib.ExitStack[Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        settings, files = self.folder / "settings.json", list(self.folder.glob("[!.]*"))
        require(not files or settings in files, "it holds other files")
        lock = sqlite3.connect(self.folder / ".lock", timeout=0)  # a lock that dies with us
        cleanup.callback(lock.close)
        lock.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")
        if settings.exists():
            self._compare(json.loads(settings.read_text("utf-8")))
        if len(files) > 1:  # else it is new, or died before its first checkpoint
            with np.load(self.folder / "checkpoint.npz") as file:
                self._restore(file)

    def _compare(self, old: dict[str, Any]) -> None:
        ours = old["format"] == 1 and old["lesson"] == self.about.name
        require(ours, "another lesson or format made it")
        free = self.about.may_change | {"EVAL_EVERY", "EVAL_ENVS", "FINAL_EPISODES"}
        changed = [
            f"{flag(name)} {shlex.quote(value if isinstance(value, str) else json.dumps(value))}"
            for name, value in old["constants"].items()
            if name not in free and self.given.get(name, value) != value
        ]
        require(not changed, f"to go on, add {' '.join(changed)}{self.about.on_change}")
        for name, layers in self.settings["networks"].items():
            theirs = [layer for layer in old["networks"][name] if layer != "InputLayer"]
            require(theirs == layers, f"its {name} network differs from this one")

    def _restore(self, file: Any) -> None:
        for name, item in self.saved.items():
            if isinstance(item, list):
                item[:] = json.loads(file[f"{name}/0"].tobytes())
                continue
            for i in range(len(item.variables)):
                variable, stored = item.variables[i], file[f"{name}/{i}"]
                if isinstance(variable, np.ndarray):  # of a buffer, only the rows that are filled
                    np.copyto(variable, stored[: len(variable)] if stored.ndim else stored)
                else:
                    variable.assign(stored)
        self.step, self.seconds, self.episodes, evaluations = json.loads(file["progress"].item())
        self.evaluations = [_Evaluation(*row) for row in evaluations]


# %% shared="curve"
# Draw the moving reward curve. In a notebook, it grows as training goes.
class _Curve(_Resuming):
    page: Any = None
    next_drawing = 0.0

    def plot(self, path: Path) -> None:
        _, steps, returns, _, _ = np.reshape(self.episodes, (-1, 5)).T
        tested_at, _, scores, _ = np.reshape(self.evaluations, (-1, 4)).T
        window = self.given["MOVING_AVERAGE_EPISODES"]
        moving = [returns[max(0, i + 1 - window) : i + 1].mean() for i in range(len(returns))]
        last = np.diff(steps, append=np.inf) > 0  # of the episodes that share a step
        across, up, dots = self.words
        axes = plt.figure(figsize=(8, 4.5), layout="constrained").gca()
        axes.plot(steps, returns, ".", color="0.75", markersize=3, label=dots)
        axes.plot(steps[last], np.array(moving)[last], lw=2, label=f"moving average of {window}")
        axes.plot(tested_at, scores, "o", label="evaluation")
        if self.goal is not None:
            axes.axhline(self.goal, color="green", linestyle="--", linewidth=1, label="goal")
        axes.set_title(f"{self.about.name} on {self.task}", parse_math=False)
        axes.set(xlabel=across, ylabel=up)
        axes.figure.legend(loc="outside lower center", ncols=4, frameon=False)
        plt.gcf().savefig(path, dpi=120)  # `plt.savefig` would draw it a second time

    def _draw(self) -> None:
        began = time.monotonic()
        self.write("reward.png", self.plot)
        if _in_kernel():
            from IPython import display

            plt.close()
            self.page = self.page or display.display("", display_id=True)
            self.page.update(display.Image((self.folder / "reward.png").read_bytes(), width=720))
        self.next_drawing = time.monotonic() + 10 * (time.monotonic() - began)


# %% shared="progress"
# Keep the books, and evaluate and save when they are due.
class _Progress(_Curve):
    bar: Any
    writer: Any
    rng: np.random.Generator
    started: float
    best_score: float | None = None

    def new_seed(self) -> int:
        return int(self.rng.integers(2**31, 2**32))  # evaluation uses the small numbers

    def record_episode(self, total: float, length: int) -> None:
        self.log(episode_return=total)
        self.episodes.append([len(self.episodes) + 1, self.step, total, length, self.seconds])

    def log(self, now: bool = False, **signals: Any) -> None:
        """Gather signals, and send their means to TensorBoard whenever the bar moves."""
        self.seconds = round(time.perf_counter() - self.started, 3)
        for name, value in signals.items():
            self.signals.setdefault(name, []).append(finite(f"the {name}", float(value)))
        if self.bar.update(min(self.step, self.bar.total) - self.bar.n) or now:
            with self.writer.as_default(self.step):
                for name in list(self.signals):
                    tf.summary.scalar(name, np.mean(self.signals.pop(name)))

    def evaluation_due(self) -> bool:
        last, every = self.evaluations[-1].step if self.evaluations else 0, self.given["EVAL_EVERY"]
        due = self.step // every > last // every or last < self.given["TOTAL_STEPS"] <= self.step
        return bool(due and self.given["EVAL_EPISODES"])

    def _score(self, policy: keras.Model) -> dict[str, float]:
        paused, self.evaluating = time.perf_counter(), True
        try:
            return self.about.evaluate(policy, range(self.given["EVAL_EPISODES"]))
        finally:
            self.evaluating = False
            self.started += time.perf_counter() - paused  # evaluating is off the clock

    def _evaluate(self) -> None:
        scores = self._score(self.policy)
        mean = scores["mean_return"]
        if not self.about.keep_best:
            for episode in getattr(scores, "episodes", []):
                self.record_episode(sum(episode.rewards), len(episode.rewards))
        self.log(True, **{f"evaluation/{name}": score for name, score in scores.items()})
        if self.best_score is None or mean >= self.best_score:
            self.best_score = mean
            self.best_policy.set_weights(self.policy.get_weights())
        self.evaluations.append(_Evaluation(self.step, self.seconds, mean, scores["std_return"]))
        self.bar.set_postfix(evaluation=f"{mean:.1f}")

    def keep_going(self, refresh: Callable[[], object] = lambda: None) -> bool:
        """`refresh` brings the networks up to date, if they are kept somewhere else."""
        more, aim = self.step < self.given["TOTAL_STEPS"], self.given["STOP_AT_RETURN"]
        with contextlib.suppress(_Leave):
            due = self.evaluation_due() and not self.interrupted
            if self.keep_best and self.evaluations and self.best_score is None and (more or due):
                # The run has been resumed, and the environment may have been edited since.
                self.best_score = self._score(self.best_policy)["mean_return"]
            if due:
                refresh()
                self._evaluate()
        if time.monotonic() >= self.next_save:
            refresh()
            self.save()
        if _in_kernel() and self.episodes and time.monotonic() >= self.next_drawing:
            self._draw()
        solved = aim is not None and self.best_score is not None and self.best_score >= aim
        return bool(more and not (solved or self.interrupted))


class _Leave(KeyboardInterrupt):
    """A signal has come while nothing that we save is half changed, so we need not wait."""


# %% shared="advice"
# Say so, in one line, if the result is of no use.
def _beats(a: Any, b: Any) -> bool:
    """Say whether one sample's mean is above another's by more than luck would explain."""
    return bool(np.mean(a) - np.mean(b) > 3 * np.sqrt(np.var(a) / len(a) + np.var(b) / len(b)))


def _advice(run: _Progress, tests: list[_Episode]) -> str:
    _, _, returns, _, _ = np.reshape(run.episodes, (-1, 5)).T
    n = min(50, len(returns) // 3) if run.keep_best else 0  # else they are not training's own
    first, last, final = returns[:n], returns[-n:], [sum(test.rewards) for test in tests]
    stuck = n > 1 and not _beats(final, first) and not _beats(last, first)
    if len(run.evaluations) > 1 and run.goal is not None:
        start, best = run.evaluations[0], max(run.evaluations, key=lambda e: e.mean_return)
        luck = 3 * np.hypot(start.std_return, best.std_return) / run.given["EVAL_EPISODES"] ** 0.5
        stuck = stuck or best.mean_return <= start.mean_return + luck < run.goal
    limit = 200 if stuck else 1_000
    seen, paid = [test.last_observation for test in tests], [np.abs(t.rewards).max() for t in tests]
    for name, size in ("observations", np.abs(seen).max()), ("rewards", max(paid)):
        if name not in run.about.scales and size and not 1 / limit <= size <= limit:
            cure = "Scale them to about 1, or use advanced/ppo_inventory.py, which does."
            return f"This lesson learns badly from {name} on a scale of {size:.3g}. {cure}"
    if any("cut_by_the_lesson" in test.last_info for test in tests):
        cure = "If they should be longer, raise --max-episode-steps."
        return f"Episodes were cut at our limit of {run.given['MAX_EPISODE_STEPS']:,} steps. {cure}"
    if n > 1 and _beats(last, final) and last.mean() - np.mean(final) > abs(last.mean()) / 4:
        cure = "Train longer, or let the observation show what the agent must remember."
        return f"Greedy play is far worse than sampled play ({last.mean():.3g}). {cure}"
    cure = "Raise --total-steps, or read docs/debugging.md."
    return f"Nothing improved, or only at the very start. {cure}" if stuck else ""


# %% shared="training"
# Start and end a run. Ctrl-C saves it, and a second Ctrl-C ends it whatever it is doing.
class _Training(_Progress):
    echo_until = 0.0

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Open the folder before the training loop, and save everything after it."""
        self.given = self.about.constants()
        with contextlib.ExitStack() as self.cleanup:
            self._begin(self.cleanup)
            try:
                with contextlib.suppress(_Leave):
                    yield
                self.save()
            except FloatingPointError as error:
                kept = f"The last good checkpoint is in {self.folder}."
                raise Stop(f"Stopped at step {self.step}: {error}. {kept}", 1) from None
            except Exception as error:
                if not isinstance(error, Stop):  # most likely a bug in the environment
                    self.save()
                    error.add_note(f"Saved in {self.folder}. tools/check.py examines environments.")
                raise
            self._draw()
        if self.interrupted:
            again = f"the same command with --run-dir {shlex.quote(str(self.folder))}"
            raise Stop(f"Saved at step {self.step}. To go on, run {again}", 128 + self.interrupted)

    def _begin(self, cleanup: contextlib.ExitStack[Any]) -> None:
        try:
            self.open(cleanup)
        except Exception as error:
            why = error if isinstance(error, Stop) else f"it is damaged or unusable ({error})"
            why = "another run is using it" if "database is locked" in str(error) else why
            raise Stop(f"Cannot use {self.folder}: {why}\nOr use a new --run-dir.") from None
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)  # a closed terminal, unless `nohup` started us
        for number in numbers:
            cleanup.callback(signal.signal, number, signal.signal(number, self.interrupt))
        self.save()
        self.write(f"code_from_step_{self.step}.py", lambda p: p.write_bytes(_source().encode()))
        self.writer = tf.summary.create_file_writer(str(self.folder), flush_millis=5_000)
        cleanup.callback(self.writer.close)
        bar = tqdm(total=self.given["TOTAL_STEPS"], ascii=True, mininterval=0.25)
        self.bar = cleanup.enter_context(bar)
        self.rng = np.random.default_rng([self.given["SEED"], self.step])
        self.started = time.perf_counter() - self.seconds

    def closing(self, env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
        """Return the environment, which will be closed when training ends."""
        self.cleanup.callback(env.close)
        return env

    def interrupt(self, number: int, frame: Any) -> None:
        if self.interrupted:
            # One event can send two signals: a closed terminal does, and so does `timeout`.
            if number in (signal.SIGINT, signal.SIGTERM) and time.monotonic() > self.echo_until:
                if _in_kernel():
                    raise KeyboardInterrupt
                os._exit(128 + number)  # any workers are watching us, and will follow
            return
        self.interrupted, self.echo_until = number, time.monotonic() + 0.1
        with contextlib.suppress(OSError):
            os.write(2, b"\nStopping to save. Press Ctrl-C again to end at once, without saving.\n")
        callers = [caller.f_locals.get("self") for caller, _ in traceback.walk_stack(frame)]
        playing = any(isinstance(caller, gym.Env) for caller in callers)
        if self.evaluating or (playing and not any(caller is self.cleanup for caller in callers)):
            raise _Leave  # or else the loop stops at its next `keep_going`

    def finish(self, scores: dict[str, float]) -> None:
        """Save and report the final test's scores, and show the plot."""
        tests = getattr(scores, "episodes", [])
        final = {"step": self.step, **scores, "returns": [sum(test.rewards) for test in tests]}
        self.write("final.json", lambda path: path.write_text(json.dumps(final, default=float)))
        report = ", ".join(f"{name.replace('_', ' ')} {x:.2f}" for name, x in scores.items())
        text = f"Best policy on fresh episodes: {report}\nThe plot and the run are in {self.folder}"
        text += f"\n{_advice(self, tests)}" if tests else ""
        print(text.strip().encode("ascii", "backslashreplace").decode())
        if _in_kernel() or (sys.stdout.isatty() and plt.get_backend().lower() != "agg"):
            plt.show()


# %% shared="predates"
def _predates(constant: str, run_dir: str, lesson: str) -> bool:
    """Say whether a folder holds a run that began before the lesson had this constant."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # `Run` reports damage
        old = json.loads(Path(run_dir, "settings.json").expanduser().read_text("utf-8"))
        return bool(run_dir) and old["lesson"] == lesson and constant not in old["constants"]
    return False


# %%
# Tell the housekeeping what is particular to this lesson.
LESSON = "alphazero_connect_four"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}
MAY_CHANGE_ON_RESUME |= {"ROLE", "N_WORKERS", "N_GAMES", "FINAL_GAMES", "YOU_START"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        about = _Lesson(
            LESSON,
            constants,
            evaluate,
            MAY_CHANGE_ON_RESUME,
            scales=("observations", "rewards"),  # the rules set both, so there is no advice to give
            keep_best=False,
            words=("positions of self-play", "points against the fixed opponent", "game"),
            task="GAME",
        )
        super().__init__(policy, saved, env_spec, about)
        if _predates("CANDIDATES", RUN_DIR, LESSON):  # so that it is still known for an old run
            del self.settings["constants"]["CANDIDATES"]

    def _restore(self, file: Any) -> None:
        super()._restore({"ratings/0": np.frombuffer(b"[]", np.uint8), **file})  # old runs lack it

    def plot(self, path: Path) -> None:
        super().plot(path)
        axes = plt.gca().twinx()
        axes.plot(*np.reshape(self.saved.get("ratings", []), (-1, 2)).T, color="green")
        axes.set_ylabel("Elo rating among its earlier selves", color="green")
        plt.savefig(path, dpi=120)


# %%
# Let a run from before Gumbel search go on as it began.
_DEFAULTS, _BEFORE_GUMBEL = constants(), {"CANDIDATES": 0, "SETTLING_SHARE": 0.0}


def _take_on_old_constants(folder: Path) -> None:
    """Its defaults were not today's, so whatever has been left alone takes the run's own value."""
    theirs = json.loads((folder / "settings.json").read_text("utf-8"))["constants"] | _BEFORE_GUMBEL
    for name, value in constants().items():
        if name in theirs and name not in MAY_CHANGE_ON_RESUME and value == _DEFAULTS[name]:
            globals()[name] = convert(name, theirs[name])
    print("This run began before Gumbel search. It goes on with its own network and constants.")


def _old_network(game: Any) -> keras.Model:
    board = keras.Input(planes([game.new_initial_state()]).shape[1:])
    x = keras.layers.Conv2D(FILTERS, 4, padding="same", activation="relu")(board)
    x = keras.layers.Conv2D(FILTERS // 2, 3, padding="same", activation="relu")(x)
    x = keras.layers.Dense(HIDDEN_UNITS, activation="relu")(keras.layers.Flatten()(x))
    logits = keras.layers.Dense(game.num_distinct_actions())(x)
    return keras.Model(board, [logits, keras.layers.Dense(1, activation="tanh")(x)])


# %%
# Write and read the games' files.
import shutil
import tempfile


def write_game(folder: Path, record: dict[str, Any]) -> None:
    name = f"{time.time_ns()}_{os.urandom(4).hex()}.json"  # no two machines choose the same
    partial = folder / "games" / f".{name}"
    try:
        with partial.open("w") as file:
            json.dump(record, file, separators=(",", ":"))
            file.flush()
            os.fsync(file.fileno())
        try:
            os.replace(partial, folder / "games" / name)
        except OSError:  # Windows will not rename a file that a virus scanner has open
            shutil.copy(partial, folder / "games" / name)  # at worst, the trainer skips this game
            with contextlib.suppress(OSError):
                partial.unlink()
    except OSError as error:
        raise Stop(f"Cannot write a game into {folder}: {error}", 1) from None


def read_game(game: Any, path: Path) -> list[Example]:
    """Return a file's examples, once a replay has shown that it holds a whole, legal game."""
    require(path.is_file() and path.stat().st_size < 1e7, "it is not a small file")
    record = json.loads(path.read_bytes())
    require(record["format"] == 1 and record["game"] == GAME, "it is of another game or format")
    position, choices = game.new_initial_state(), []
    for move in record["moves"]:
        require(move in position.legal_actions(), "it has an illegal move")
        choices.append(len(position.legal_actions()))
        position.apply_action(move)
    searched = len(record["searches"])
    require(is_over(position) and 0 < searched <= len(choices), "it is not a finished game")
    for count, found in zip(choices[-searched:], record["searches"], strict=True):
        for weights in found["visits"], found.get("pi", found["visits"]):
            sound = len(weights) == count and min(weights) >= 0 and 0 < sum(weights) < 1e12
            require(sound and -1 <= found["q"] <= 1, "its searches do not fit its moves")
    return examples_from(game, record)


# %% shared="child process"
import ctypes
import multiprocessing.connection
import signal
import sys
import threading


def _settle_as_child() -> None:
    """Leave Ctrl-C, a closed terminal and the GPU to the parent, and end when it does."""
    for name in {"SIGINT", "SIGHUP"} & set(dir(signal)):  # on Windows, a child inherits no handler
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    sys.stdout, sys.stderr = _Console(sys.stdout), _Console(sys.stderr)
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or TensorFlow takes the whole card
    parent: Any = multiprocessing.parent_process()

    def die_with_parent() -> None:
        multiprocessing.connection.wait([parent.sentinel])  # returns on `kill -9` too
        os._exit(0)

    threading.Thread(target=die_with_parent, daemon=True).start()
    if sys.platform == "linux":  # a hang in C code can stop that thread, so ask the kernel as well
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # 1 is PR_SET_PDEATHSIG


# %%
# The self-play role: join a run, and write games into its folder.
def best_network(folder: Path) -> keras.Model:
    with tempfile.TemporaryDirectory() as ours:  # a copy, as the trainer may replace it meanwhile
        return keras.models.load_model(shutil.copy(folder / "policy.keras", ours))


def join_run(folder: Path, *keep: str) -> keras.Model:
    """Take on a run's constants, except those to `keep`, and return its best network."""
    try:
        settings = json.loads((folder / "settings.json").read_text("utf-8"))
        require(settings["lesson"] == LESSON, "another lesson made it")
        stored = _BEFORE_GUMBEL | settings["constants"]
        theirs = (set(stored) & set(constants())) - MAY_CHANGE_ON_RESUME - {*keep}
        globals().update({name: convert(name, stored[name]) for name in theirs})
        return best_network(folder)
    except Exception as error:
        raise Stop(f"No network in {folder}. Start the trainer there first. ({error})") from None


def _leave_the_gpu() -> None:
    """TensorFlow would take the whole card, which the trainer needs."""
    with contextlib.suppress(RuntimeError):  # in a notebook, it has been taken already
        tf.config.set_visible_devices([], "GPU")


def be_self_player(folder: Path, told_to_stop: Callable[[], bool] = lambda: False) -> None:
    """Write games into the folder until the trainer says that it has had enough."""
    network, loaded = join_run(folder), None
    rng = np.random.default_rng()  # seeded by the system, so no two processes play the same games
    games = self_play(load_game(), Judge(network), rng)
    (folder / "games").mkdir(exist_ok=True)
    while not (folder / "games" / ".enough").exists():
        if told_to_stop():
            return
        if (folder / "games" / ".wait").exists():  # the trainer is behind
            time.sleep(0.2)
            continue
        with contextlib.suppress(PermissionError):  # on Windows, while it is being replaced
            saved_at = (folder / "policy.keras").stat().st_mtime_ns
            if saved_at != loaded:
                network.set_weights(best_network(folder).get_weights())
                loaded = saved_at
        for record in next(games):
            write_game(folder, record)
    print("The trainer has had enough games.")


# %%
# Start the trainer's own self-players, and keep them running.
def self_play_process(folder: Path, games: int) -> None:
    _settle_as_child()
    _leave_the_gpu()
    gc.set_threshold(50_000)  # a search makes many objects, and none needs the collector
    globals().update(N_GAMES=games)
    be_self_player(folder)


class _SelfPlayProcess(multiprocessing.context.SpawnProcess):  # a forked TensorFlow would hang
    """`strikes` counts the ones before it that were killed with no game taken in meanwhile."""

    def __init__(self, folder: Path, first_step: int, strikes: int) -> None:
        super().__init__(target=self_play_process, args=[folder, N_GAMES], daemon=True)
        self.first_step, self.strikes = first_step, strikes


class _SelfPlayThread(threading.Thread):
    """Stands in for a process in a notebook. One is enough, as threads take turns."""

    exitcode = 1  # nothing can kill a thread, so one that ends early has failed

    def __init__(self, folder: Path) -> None:
        self.stopping = threading.Event()
        super().__init__(target=be_self_player, args=[folder, self.stopping.is_set], daemon=True)

    def kill(self) -> None:
        self.stopping.set()


def kept_running(process: Any, run: Run, cleanup: contextlib.ExitStack[Any]) -> Any:
    """Return this self-player if it is alive, or else a new one."""
    if process and (process.is_alive() or run.interrupted):
        return process
    if process and process.exitcode > 0:  # a signal gives a code below 0
        run.save()
        raise Stop(f"Self-play failed, with the error above. Saved in {run.folder}.", 1)
    strikes = process.strikes + 1 if process and process.first_step == run.step else 0
    if strikes == 3:
        run.save()
        raise Stop(f"Self-play keeps being killed. Is memory short? Saved in {run.folder}.", 1)
    if IN_NOTEBOOK:
        process = _SelfPlayThread(run.folder)
        process.start()
    else:
        process = _SelfPlayProcess(run.folder, run.step, strikes)
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # so that it is born deaf to Ctrl-C
        process.start()
        signal.signal(signal.SIGINT, handler)
    cleanup.callback(process.join)  # these run last to first
    cleanup.callback(process.kill)
    return process


# %% shared="notes"
# For programs that import this lesson. The lesson itself puts plain lists in `saved`.
class Notes:
    """A list, as `items`, that can stand in `saved` like anything else that has `variables`."""

    def __init__(self, items: list[Any] | None = None) -> None:
        self.items = [] if items is None else items
        self.variables = [self]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.frombuffer(json.dumps(self.items).encode(), np.uint8)

    def assign(self, saved: np.ndarray) -> None:
        self.items[:] = json.loads(saved.tobytes())


# %%
# The trainer's role: take in each game that turns up in the folder.
class Agent(Learner):
    """A learner, and the names of the files that it has taken in."""

    def __init__(self, game: Any) -> None:
        _check_sizes(game)
        super().__init__(game, _old_network if _predates("CANDIDATES", RUN_DIR, LESSON) else None)
        self.taken_in: list[str] = []
        self.saved["used"] = self.taken_in
        self.used = Notes(self.taken_in)  # the same list, for programs that import this lesson


def examples_in(agent: Agent, run: Run, name: str) -> list[Example]:
    try:
        return read_game(agent.game, run.folder / "games" / name)
    except Exception as error:  # a stray file can be wrong in any way at all
        run.bar.write(f"Skipping games/{name!a}: {str(error)[:100]!a}", file=sys.stderr)
        return []


def take_in(agent: Agent, run: Run, name: str) -> None:
    if examples := examples_in(agent, run, name):
        agent.taken_in.append(name)
        learn_from(examples, agent, run)


def _refill_buffer(agent: Agent, run: Run) -> None:
    for name in reversed(agent.taken_in):  # newest first, so each goes in at the front
        room = BUFFER_SIZE - len(agent.buffer)
        if not room or run.interrupted:
            return
        agent.buffer.extendleft(reversed(examples_in(agent, run, name)[-room:]))


def _ask_to_wait(games: Path, behind: bool) -> None:
    with contextlib.suppress(PermissionError):  # another program has it open; try again next time
        if behind:
            (games / ".wait").touch()
        else:
            (games / ".wait").unlink(missing_ok=True)


def train(agent: Agent, run: Run) -> None:
    """Learn from each game that turns up in the folder, until the budget is spent."""
    games = run.folder / "games"
    games.mkdir(exist_ok=True)
    (games / ".enough").unlink(missing_ok=True)
    _refill_buffer(agent, run)
    seen, waiting = set(agent.taken_in), collections.deque[str]()
    with contextlib.ExitStack() as cleanup:
        players: list[Any] = []
        if ROLE == "all":
            players = [None] * (1 if IN_NOTEBOOK else N_WORKERS)
        while run.keep_going():
            players = [kept_running(player, run, cleanup) for player in players]
            if not waiting:
                time.sleep(0.2 + min(len(seen) / 50_000, 2))  # a full folder is slow to list
                new = set(os.listdir(games)) - seen
                waiting += sorted(name for name in new if not name.startswith("."))
                seen.update(waiting)
            _ask_to_wait(games, behind=len(waiting) > 500)
            if waiting:
                take_in(agent, run, waiting.popleft())
    if not run.interrupted:
        (games / ".enough").touch()


# %%
# The third role: a game against you.
def picture(position: Position) -> str:
    if GAME == "chess":  # its plain text is a one-line code
        return str(position.debug_string().split("\n", 2)[2].split("To play")[0])
    return f"{position}0123456" if GAME == "connect_four" else str(position)


def ask_for_move(position: Position) -> int:
    """Ask until the answer is a legal move. Few moves go by number, and many by name."""
    moves = position.legal_actions()
    if GAME in COUNTER_PLANES:  # columns, or squares in reading order
        names = {str(move): move for move in moves}
    else:
        names = {position.action_to_string(move).rstrip("+#"): move for move in moves}
    while (answer := input(f"Your move ({', '.join(names)}): ").strip().rstrip("+#")) not in names:
        print(f"{answer!a} is not a legal move here.")
    return int(names[answer])


def play_a_person(folder: Path) -> None:
    opponent = searcher(Judge(join_run(folder, "PLAY_SIMULATIONS")), PLAY_SIMULATIONS)
    position = load_game().new_initial_state()
    you = position.current_player() if YOU_START else 1 - position.current_player()
    while not is_over(position):
        if position.current_player() == you:
            print(f"\n{picture(position)}\n")
            move = ask_for_move(position)
        else:
            move = opponent([position])[0]
            print(f"The network plays {position.action_to_string(move)}.")
        position = position.child(move)
    verdict = {1: "You win.", 0: "A draw.", -1: "The network wins."}[int(outcome(position, you))]
    print(f"\n{picture(position)}\n\n{verdict}")


# %%
# Show a game against the fixed opponent, in a notebook.
def _draw_counters(end: Position, ours: int) -> None:
    """Draw the last board, with the number of its move on each counter."""
    position = end.get_game().new_initial_state()
    shape = position.get_game().observation_tensor_shape()
    axes, before = plt.figure(figsize=(4.5, 4)).gca(), np.zeros(shape[1:])
    for number, move in enumerate(end.history(), start=1):
        colour = "gold" if position.current_player() == ours else "lightskyblue"
        position = position.child(move)
        after = np.reshape(position.observation_tensor(0), shape)[COUNTER_PLANES[GAME]].sum(axis=0)
        ((row, column),) = np.argwhere(after > before)
        axes.add_patch(plt.Circle((column, row), 0.45, color=colour))
        axes.text(column, row, str(number), ha="center", va="center")
        before = after
    axes.set(xlim=(-0.5, shape[2] - 0.5), ylim=(-0.5, shape[1] - 0.5), xticks=[], yticks=[])
    axes.set(aspect="equal", title="The network is yellow")
    axes.yaxis.set_inverted(GAME != "connect_four")  # only its rows count from the floor
    plt.show()


def _show_game(policy: keras.Model) -> None:
    game = load_game()
    games, opponent = [game.new_initial_state()], _fixed_opponent(game, SEED)
    ((points, length),) = match(searcher(Judge(policy), PLAY_SIMULATIONS), opponent, games)
    result = {1.0: "wins", 0.5: "draws", 0.0: "loses"}[points]
    print(f"One more game against the fixed opponent. The network {result} in {length} moves.")
    if GAME in COUNTER_PLANES:
        _draw_counters(games[0], ours=0)
    else:
        position, moves = game.new_initial_state(), []
        for move in games[0].history():
            moves.append(position.action_to_string(move))
            position = position.child(move)
        print(f"{', '.join(moves)}\n\n{picture(position)}")


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# Each grey dot is a game against the fixed opponent: a loss, a draw or a win. On a small game, the
# search alone may settle every one of those, and leave that curve flat. The green line, the rating,
# still shows the network learning. In TensorBoard, the gap between `explained_variance_after` and
# `_before` is how much of a batch is learned by heart.
#
# In a notebook, one game is then drawn on the page. To play one yourself, set `ROLE = "play"` and
# `RUN_DIR = str(run.folder)`, and call `main()` again.


# %%
def lesson() -> None:
    """Take up a role. The trainer ends with a longer match against the fixed opponent."""
    global agent, run  # in a notebook they remain, for you to question
    folder = Path(RUN_DIR).expanduser()
    if ROLE in ("self-play", "play"):
        try:
            _leave_the_gpu()
            if ROLE == "self-play":
                be_self_player(folder)
            else:
                play_a_person(folder)
        except (KeyboardInterrupt, EOFError) as reason:
            raise Stop("\nStopped.", 130 if isinstance(reason, KeyboardInterrupt) else 0) from None
        return
    if _predates("CANDIDATES", RUN_DIR, LESSON):
        _take_on_old_constants(folder)
    agent = Agent(load_game())
    run = Run(agent.policy, agent.saved)
    with run.training():
        train(agent, run)
    run.finish(evaluate(run.best_policy, range(_TEST_SEED, _TEST_SEED + FINAL_GAMES)))
    if IN_NOTEBOOK:
        _show_game(run.best_policy)


# %% shared="main"
def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()
# %% [markdown]
# ## Try this
#
# Tic-tac-toe is quicker. This command tests the network alone, with no search. A draw in every game
# would score 0.5, and it gets close:
#
#     python alphazero_connect_four.py --game tic_tac_toe --filters 16 --simulations 8 \
#         --play-simulations 0 --arena-simulations 0 --opponent-rollouts 50 --n-workers 1 \
#         --total-steps 6000 --arena-every 1000 --eval-every 1000 --eval-episodes 40 \
#         --steps-per-update 16 --batch-size 64 --n-games 32
#
# 1. `--simulations 1`. With next to no search, the targets are hardly better than the network's own
#    hunch. It learns more slowly.
# 2. `--random-moves 0 --temperature 0`. Nothing is left to chance, so each champion plays one game
#    over and over. The network learns that one by heart, and loses as soon as the opponent plays
#    another.
# 3. `--candidates 0`. This is the AlphaZero papers' search, with visit counts as the targets.
#    Expect no clear change: on a game this small, either search is good enough.
