# %% [markdown]
"""
# Lesson B. Value iteration: plan, when you know the rules

You must cross a frozen lake without falling through a hole. The ice is slippery: only one step in
three goes where you aimed it. The far corner pays 1, and nothing else pays anything.

In lesson A an action was worth what it paid. Here nearly every action pays nothing, and is good or
bad for where it leads. This lesson shows how to put a number on that. We are given the rules of
the game, so there is nothing to explore: we can work out the best way across before taking a step.

Book: Sutton and Barto, "Reinforcement learning: an introduction" (second edition, 2018), chapters
3 and 4.

    python basics/value_iteration_frozenlake.py                    # plan, test, then plot
    python basics/value_iteration_frozenlake.py --env-id Taxi-v4   # see --help for all the flags

In a few seconds you should see a plan that gets across in time on about 74% of its tries, often by
aiming away from the goal.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium>=1.4,<1.5", "numpy>=2.1,<3", "matplotlib>=3.10,<4", "tqdm>=4.67,<5"]
# ///
from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from gymnasium.envs.toy_text import FrozenLakeEnv
from tqdm import tqdm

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


# %% [markdown]
# ## Constants

# %%
ENV_ID: str = "FrozenLake-v1"  # any Gymnasium id, or my_module:Name-v0, that has its rules in P
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
METHOD: str = "value_iteration"  # or policy_iteration
GAMMA: float = 0.99  # the discount; raise it to be more patient, at the price of more sweeps
TOLERANCE: float = 1e-8  # values have settled when none moves by more; higher stops sooner
MAX_SWEEPS: int = 50_000  # give up if the values have not settled by then
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
FINAL_EPISODES: int = 1_000  # episodes in the final test; more gives a surer score
SEED: int = 0  # for the final test; planning uses no luck
PICTURE: str = "value_iteration_frozenlake.png"  # where the curve is saved, in place of any earlier


# %% [markdown]
# ## States, and the rules
#
# The game is called the **environment**, and ours comes from the Gymnasium library. It is always in
# some **state** s: here, the square that we stand on, numbered 0 to 15, row by row. The agent picks
# an action a (0 left, 1 down, 2 right, 3 up). The environment pays a reward r and moves to the next
# state, s′. One game is an **episode**, and at a hole or the goal it is over, or `terminated`.
#
# What happens next depends only on s and a, and not on how we got there. Such a game is called a
# **Markov decision process**, and its rules fit in a table. `P[s][a]` lists everything that can
# come of action a in state s, as (chance p, s′, r, terminated). We copy that into arrays.


# %%
class Rules(NamedTuple):
    """Each array is (states, actions, outcomes). An unused outcome has a chance of 0."""

    chances: np.ndarray
    next_states: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    start: int  # a state in which an episode can begin, whose value we will plot


def read_rules(table: Any, start: int = 0) -> Rules:
    pairs = list(np.ndindex(len(table), len(table[0])))
    most = max(len(table[s][a]) for s, a in pairs)
    require(len(pairs) * most <= 10**6, "P passes 1,000,000 outcomes. Use q_learning_cliff.py.")
    columns = np.zeros((4, len(table), len(table[0]), most))
    for s, a in pairs:
        columns[:, s, a, : len(table[s][a])] = np.transpose(table[s][a])
    chances, next_states, rewards, terminated = columns
    return Rules(chances, next_states.astype(int), rewards, terminated, start)


# %% [markdown]
# Here is the lake (Start, Frozen, Hole, Goal), and what comes of aiming right from square 14, next
# to the goal. We may get there, or slip to either side. We never slip backwards.

# %%
if IN_NOTEBOOK:
    lake = FrozenLakeEnv()
    lake_rules = read_rules(lake.P)
    print(*map(" ".join, np.array(lake.desc, str)), sep="\n")
    for chance, landing, paid, over in lake.P[14][2]:
        print(f"p = {chance:.2f}: s′ = {landing}, r = {paid}, terminated {over}")

# %% [markdown]
# ## What do we want?
#
# An episode's **return** is the sum of its rewards. For planning we count a reward for a little
# less with each step that we must wait for it. Seen from step t, what is still to come is worth
#
#     Gₜ = rₜ + γ·rₜ₊₁ + γ²·rₜ₊₂ + …  =  rₜ + γ·Gₜ₊₁
#
# The **discount** γ (gamma) is a little below 1. It makes a quick crossing better than a slow one,
# and keeps the sum finite in a game that never ends.
#
# A policy now depends on where we are: π(a | s) is the probability of action a in state s. The
# **value** of a state, V(s), is the average G from there, if we follow π. The value of an action,
# Q(s, a), is the average G if we take a first, and follow π after that.
#
# ## The Bellman equation
#
# Those averages run over every possible future, which sounds hopeless. But Gₜ = rₜ + γ·Gₜ₊₁ lets us
# look just one step ahead, and leave the rest to the value of wherever we land:
#
#     Q(s, a) = Σ p · (r + γ · (1 − terminated) · V(s′))       summed over the outcomes
#     V(s)    = Σ π(a | s) · Q(s, a)                           summed over the actions
#
# (1 − terminated) says that nothing follows the end. Together the two lines are the **Bellman
# equation**, which ties each state's value to its neighbours'. Most of this course rests on it.


# %% exercise="action_values state_values"
def action_values(
    chances: np.ndarray,
    rewards: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    gamma: float,
) -> np.ndarray:
    """Return Q, as (states, actions). The four arrays are (states, actions, outcomes)."""
    return (chances * (rewards + gamma * (1 - terminated) * next_values)).sum(axis=2)


def state_values(policy: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Return V, as (states,). `policy` and `q` are (states, actions)."""
    return (policy * q).sum(axis=1)


def look_ahead(rules: Rules, values: np.ndarray) -> np.ndarray:
    """Return Q, given a guess at V."""
    next_values = values[rules.next_states]  # V(s′) for every outcome at once
    return action_values(rules.chances, rules.rewards, next_values, rules.terminated, GAMMA)


# %% [markdown]
# ## How good is a policy?
#
# V stands on both sides of the equation, so we need V to find V. The way out is to guess. Start
# with zeros, work out the right-hand side for every state, and take that as the new guess. This is
# one **sweep**. It puts one more step of real rewards in front of the old guess, whose error is
# multiplied by γ. So the error dies away, however bad the guess was. Sweeping until nothing moves
# is **policy evaluation**.


# %%
def settle(sweep: Callable[..., Any], values: np.ndarray, start: int, curve: list[float]) -> Any:
    """Sweep until the values stop moving, and return them. Each sweep adds V(start) to `curve`."""
    for _ in tqdm(range(MAX_SWEEPS - len(curve)), "Sweeps", leave=False, disable=None, delay=1):
        old, values = values, finite("A value", sweep(values))
        curve.append(values[start])
        if np.abs(values - old).max() <= TOLERANCE:
            return values
    why = "With a discount of 1, rewards that never end have no sum. " if GAMMA == 1 else ""
    cure = "Lower --gamma, or raise --max-sweeps."
    raise Stop(f"The values have not settled after {MAX_SWEEPS:,} sweeps. {why}{cure}")


def evaluate_policy(rules: Rules, policy: np.ndarray, guess: np.ndarray, curve: list[float]) -> Any:
    """Return V, as (states,), for a policy of (states, actions)."""
    return settle(lambda v: state_values(policy, look_ahead(rules, v)), guess, rules.start, curve)


def draw_lake(axes: Any, lake: Any, values: np.ndarray, policy: np.ndarray, title: str) -> None:
    """Shade each square by its value, and mark the actions that the policy may take."""
    axes.imshow(values.reshape(lake.desc.shape), cmap="Greens", alpha=0.6)
    for s, letter in enumerate(lake.desc.flat if max(lake.desc.shape) <= 12 else []):
        arrows = "".join(np.array(list("←↓→↑"))[policy[s] > 0])
        text = {b"H": "hole", b"G": "goal"}.get(letter, f"{arrows}\n{values[s]:.2f}")
        size = min(10, 72 / max(lake.desc.shape))
        axes.text(s % lake.ncol, s // lake.ncol, text, ha="center", va="center", size=size)
    axes.set(title=title, xticks=[], yticks=[])


# %% [markdown]
# Here is V for a policy that picks at random. From the start it is worth about 0.01, since it
# nearly always drowns. Still, the values rise towards the goal, and that is a clue.

# %%
if IN_NOTEBOOK:
    aimless = np.full((16, 4), 0.25)
    aimless_values = evaluate_policy(lake_rules, aimless, np.zeros(16), [])
    draw_lake(plt.figure(figsize=(3.5, 3.5)).gca(), lake, aimless_values, aimless, "random play")
    plt.show()

# %% [markdown]
# ## Policy iteration: evaluate, improve, repeat
#
# Follow the clue: in each state, switch to the action with the highest Q. Taking that action once,
# and then going on as before, is at least as good as the old policy. So taking it every time is
# too. This **greedy** policy has new values, so evaluate it, and improve it again. When that
# changes nothing, no policy is better in any state, and ours is called **optimal**.


# %% exercise="greedy_policy"
def greedy_policy(q: np.ndarray) -> np.ndarray:
    """Return π, with the best actions of each state sharing equally. Both are (states, actions)."""
    best = np.isclose(q, q.max(axis=1, keepdims=True), rtol=1e-12, atol=0)  # rounding splits ties
    return best / best.sum(axis=1, keepdims=True)


def policy_iteration(rules: Rules, curve: list[float]) -> np.ndarray:
    """Return the optimal V."""
    values = np.zeros(len(rules.chances))
    policy = greedy_policy(np.zeros(rules.chances.shape[:2]))  # all tie, so this is random play
    while True:
        values = evaluate_policy(rules, policy, values, curve)  # the last V is a good first guess
        old, policy = policy, greedy_policy(look_ahead(rules, values))
        if np.array_equal(policy, old):
            return values


# %% [markdown]
# Two rounds, starting from random play. The first alone takes the start from 0.01 to over 0.5.

# %%
if IN_NOTEBOOK:
    worth = aimless_values
    for turn, panel in enumerate(plt.subplots(1, 2, figsize=(7, 3.5))[1], start=1):
        improved = greedy_policy(look_ahead(lake_rules, worth))
        worth = evaluate_policy(lake_rules, improved, worth, [])
        draw_lake(panel, lake, worth, improved, f"after improvement {turn}")
    plt.show()

# %% [markdown]
# ## Value iteration: do both at once
#
# Why evaluate a policy to eight decimals, only to throw it away? Improve after every sweep instead.
# A greedy policy's average Q is simply the highest Q, so the policy drops out altogether:
#
#     V(s) = max Q(s, ·)
#
# The dot stands for "each action". This is the **Bellman optimality equation**, and sweeping with
# it is **value iteration**. It settles on the optimal values, and being greedy about those is an
# optimal policy.


# %% exercise="best_values"
def best_values(q: np.ndarray) -> np.ndarray:
    """Return V under the best action, as (states,). `q` is (states, actions)."""
    return q.max(axis=1)


def value_iteration(rules: Rules, curve: list[float]) -> np.ndarray:
    """Return the optimal V."""
    guess = np.zeros(len(rules.chances))
    return settle(lambda v: best_values(look_ahead(rules, v)), guess, rules.start, curve)


# %% [markdown]
# Watch the news of the goal spread, one square a sweep. Where it has not arrived, all actions tie.

# %%
if IN_NOTEBOOK:
    worth, panels = np.zeros(16), iter(plt.subplots(1, 3, figsize=(10.5, 3.5))[1])
    for sweeps in range(1, 101):
        ahead = look_ahead(lake_rules, worth)
        worth = best_values(ahead)
        if sweeps in (1, 3, 100):
            draw_lake(next(panels), lake, worth, greedy_policy(ahead), f"sweep {sweeps}")
    plt.show()

# %% [markdown] shared="basics housekeeping"
# ## Housekeeping (safe to skip)
#
# There is no reinforcement learning from here to "Run it". In a notebook, run these cells and
# move on.

# %% shared="basics flags"
import argparse
import json
import re
import sys
from pathlib import Path


def _flag(name: str) -> str:
    return "--" + name.lower().replace("_", "-")


def require_between(low: float, high: float, *names: str) -> None:
    for name in names:
        require(low <= globals()[name] <= high, f"{_flag(name)} must be from {low:,} to {high:,}.")


def _convert(name: str, value: Any) -> Any:
    """Give a flag's text, or an edited constant, the type in its annotation."""
    kind, word = __annotations__[name], str(value).lower()
    try:
        if kind.startswith("dict"):
            return {**(json.loads(value) if isinstance(value, str) else value)}
        if kind == "int" and float(word).is_integer():
            return int(float(word))
        if kind == "bool":
            return {"true": True, "false": False}[word]
        return {"float": float, "str": str}[kind](value)
    except (KeyError, TypeError, ValueError):
        kind = kind.replace("dict", "JSON dict")
        raise Stop(f"{_flag(name)} must be a valid {kind}, not {value!r}.") from None


def launch(lesson: Callable[[], None], argv: list[str] | None, hint: str = "") -> None:
    """Let flags override the constants for one run of the lesson."""
    in_kernel = IN_NOTEBOOK or "get_ipython" in vars(sys.modules["__main__"])
    defaults = {name: globals()[name] for name in __annotations__ if name.isupper()}
    source = Path(__file__).read_text("utf-8") if "__file__" in globals() else ""
    comments = dict(re.findall(r"(?m)^([A-Z_]+): .*?  # (.*)", source))
    parser = argparse.ArgumentParser(usage="%(prog)s [--help] [--FLAG X]", allow_abbrev=False)
    for name, value in defaults.items():
        about = f"{comments.get(name, '')} [{value!r}]".replace("%", "%%")
        parser.add_argument(_flag(name), dest=name, default=value, help=about, metavar="X")
    try:
        given, unknown = parser.parse_known_args((argv or []) if in_kernel else argv)
        require(not unknown, f"Unknown: {' '.join(unknown)}. --help lists the flags. {hint}")
        globals().update({name: _convert(name, value) for name, value in vars(given).items()})
        require_between(0, 10**9, "SEED")
        usable = PICTURE.lower().endswith(".png") and Path(PICTURE).expanduser().parent.is_dir()
        require(usable, "--picture must name a .png file, in a folder that exists.")
        lesson()
    except (Stop, FloatingPointError, KeyboardInterrupt) as problem:
        if in_kernel:
            raise
        parser.exit(*(2, f"{problem}\n") if problem.args else (130, "\nStopped.\n"))
    finally:
        globals().update(defaults)


def _save_and_show() -> None:
    try:
        plt.savefig(Path(PICTURE).expanduser(), format="png")
    except OSError as error:
        raise Stop(f"Cannot save the picture: {error}. Choose another --picture.") from None
    print(f"The curve is in {Path(PICTURE).expanduser().resolve()}")
    # A window waits to be closed, so it opens only if somebody is at the terminal.
    watched = sys.stdout.isatty() and plt.gcf().canvas.required_interactive_framework
    if watched or "inline" in plt.get_backend():
        plt.show()
    plt.close()


# %% shared="basics environment"
class _Numbered(gym.Wrapper[Any, Any, Any, Any]):
    """Number states and actions from 0, so that they index a table, and end every episode."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        limited = env.spec and env.spec.max_episode_steps
        super().__init__(env if limited else gym.wrappers.TimeLimit(env, MAX_EPISODE_STEPS))
        seen: Any = env.observation_space
        moves, discrete = env.action_space, gym.spaces.Discrete
        if not isinstance(moves, discrete):
            real = isinstance(moves, gym.spaces.Box) and np.issubdtype(moves.dtype, np.floating)
            other = "ddpg_pendulum.py" if real else "advanced/ppo_inventory.py"
            raise Stop(f"A table needs Discrete actions, not {moves}. Use {other}.")
        self.keys: list[Any] = list(seen) if isinstance(seen, gym.spaces.Dict) else []
        if isinstance(seen, (gym.spaces.Tuple, gym.spaces.MultiDiscrete)):
            self.keys = list(range(len(seen)))
        parts, cure = [seen[key] for key in self.keys] or [seen], "Use dqn_cartpole.py."
        countable = all(isinstance(part, discrete) for part in parts)
        require(countable, f"A table needs Discrete states, not {seen}. {cure}")
        *self.parts, self.moves = [range(p.start, p.start + p.n) for p in [*parts, moves]]
        rows = np.prod([len(part) for part in self.parts], dtype=float)
        require(rows * moves.n <= 10**7, f"The table would pass 10,000,000 entries. {cure}")
        self.observation_space, self.action_space = discrete(int(rows)), discrete(int(moves.n))

    def number(self, seen: Any) -> int:
        row = 0
        for part, value in zip(self.parts, [seen[k] for k in self.keys] or [seen], strict=True):
            if int(value) not in part:
                raise Stop(f"The state {seen} is outside {self.env.observation_space}. Widen it.")
            row = row * len(part) + int(value) - part.start
        return row

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, Any]:
        seen, info = self.env.reset(seed=seed, options=options)
        return self.number(seen), info

    def step(self, action: int) -> tuple[int, float, bool, bool, Any]:
        seen, reward, terminated, truncated, info = self.env.step(self.moves[action])
        reward = finite("The environment's reward", float(np.asarray(reward).item()))
        return self.number(seen), reward, bool(terminated), bool(truncated), info


def make_env() -> _Numbered:
    """Return the game in ENV_ID, once it has shown that it can take a step."""
    require_between(1, 100_000, "MAX_EPISODE_STEPS", "FINAL_EPISODES")
    sys.path.insert(0, str(Path.cwd()))  # so that my_module:Name-v0 is found in the current folder
    try:
        env = _Numbered(gym.make(ENV_ID, **ENV_KWARGS))
        env.reset(seed=SEED)
        env.step(0)
    except (gym.error.Error, ImportError, TypeError, ValueError, KeyError, AssertionError) as error:
        cure = "Check --env-id (my_module:Name-v0) and --env-kwargs. tools/check.py can say more."
        raise Stop(f"Cannot play {ENV_ID}: {error!r}\n{cure}") from error
    return env


# %% shared="basics final test"
def _play(env: gym.Env[Any, Any], scores: np.ndarray, rng: Any) -> tuple[float, int, bool]:
    """Play the top-scoring actions once. Return the return, the steps, and `terminated`."""
    state, total, steps = env.reset(seed=int(rng.integers(2**31)))[0], 0.0, 0
    while True:
        best = np.flatnonzero(scores[state] == scores[state].max())
        state, reward, terminated, truncated, _ = env.step(best[int(rng.random() * len(best))])
        total, steps = total + float(reward), steps + 1
        if terminated or truncated:
            return total, steps, terminated


def final_test(env: gym.Env[Any, Any], scores: np.ndarray, advice: str) -> float:
    """Print and return greedy play's mean return, and say so if it is of little use."""
    rng, ties = np.random.default_rng([SEED, 1]), np.zeros_like(scores)
    episodes = tqdm(range(FINAL_EPISODES), "Final test", leave=False, disable=None, delay=1)
    returns, lengths, ended = np.array([_play(env, scores, rng) for _ in episodes]).T
    by_chance, steps = [], 0
    while steps < 5_000:
        total, length, _ = _play(env, ties, rng)
        by_chance.append(total)
        steps += length
    mean, error = returns.mean(), returns.std() / np.sqrt(len(returns))
    print(f"Final policy: mean return {mean:.3f} (standard error {error:.3f}) over", end=" ")
    print(f"{len(returns):,} episodes of about {lengths.mean():.0f} steps.")
    if mean - 2 * error <= np.mean(by_chance):
        print(f"That is not clearly better than random play's {np.mean(by_chance):.3f}. {advice}")
    elif ended.mean() < 0.8:
        why = "If the task has an end, the policy goes in circles or needs more time."
        print(f"{1 - ended.mean():.0%} of them ran out of time. {why} {advice}")
        print('For more time, put "max_episode_steps" in --env-kwargs.')
    return float(mean)


# %%
def check_settings() -> None:
    require_between(0, 1, "GAMMA", "TOLERANCE")
    require_between(1, 10**6, "MAX_SWEEPS")
    methods = "value_iteration", "policy_iteration"
    require(METHOD in methods, f"--method must be {' or '.join(methods)}.")


def _published_rules(env: _Numbered) -> Rules:
    """Check the environment's P, and number its states and actions as `env` does."""
    table: Any = getattr(env.unwrapped, "P", None)
    require(table is not None, f"{ENV_ID} publishes no rules in P. Use basics/q_learning_cliff.py.")
    form = "It must list (chance, next state, reward, terminated), with chances that sum to 1."

    def outcomes(state: Any, action: int) -> list[Any]:
        try:
            listed = table[state][action]
            rows = np.array([(p, 0 if end else env.number(s), r, end) for p, s, r, end in listed])
            if np.isfinite(rows).all() and min(rows[:, 0]) >= 0 and abs(sum(rows[:, 0]) - 1) < 1e-6:
                return list(rows)
        except (LookupError, TypeError, ValueError):
            pass
        raise Stop(f"P[{state}][{action}] is missing or wrong. {form}")

    pairs = gym.spaces.flatdim(env.observation_space) * len(env.moves)
    require(pairs <= 100_000, "States x actions passes 100,000. Use basics/q_learning_cliff.py.")
    states = itertools.product(*env.parts) if env.keys else env.parts[0]
    return read_rules([[outcomes(s, a) for a in env.moves] for s in states], env.reset(seed=0)[0])


# %% [markdown]
# ## Run it
#
# We plan, and then play for the first time. The curve is the value of the start, sweep by sweep.
# The score is higher than that value, because the score is not discounted. It also loses a little
# to something that the rules do not mention: Gymnasium stops this game after 100 steps. Such an
# episode is called `truncated`.
#
# Look at the squares with one hole beside them. Their arrows point straight away from it, even into
# a wall, since backwards is the one way that we never slip. Nobody told the planner this trick.


# %%
values: np.ndarray
policy: np.ndarray
curve: list[float]
score: float


def lesson() -> None:
    """Plan from the rules, then test the plan in the game itself."""
    global values, policy, curve, score  # in a notebook they remain, for you to question
    check_settings()
    with make_env() as env:
        rules, curve = _published_rules(env), list[float]()
        plan = value_iteration if METHOD == "value_iteration" else policy_iteration
        values = plan(rules, curve)
        policy = greedy_policy(look_ahead(rules, values))
        print(f"Settled after {len(curve):,} sweeps. The start is worth {curve[-1]:.3f}.")
        advice = "Check that a reward is in reach, or try another --gamma or a lower --tolerance."
        score = final_test(env, policy, advice)
    on_ice = isinstance(env.unwrapped, FrozenLakeEnv)
    _, axes = plt.subplots(1, 1 + on_ice, figsize=(10, 4.5), layout="constrained", squeeze=False)
    axes[0, 0].plot(range(len(curve) + 1), [0, *curve])
    axes[0, 0].set(xlabel="sweep", ylabel="value of the start", title=METHOD.replace("_", " "))
    if on_ice:
        draw_lake(axes[0, 1], env.unwrapped, values, policy, "the plan, and its values")
    _save_and_show()


# %% shared="main"
def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()

# %% [markdown]
# ## Try this
#
# 1. `--gamma 0.8`. An impatient planner takes risks to arrive sooner, and gets across 45% of the
#    time, not 74%. Its plan is still optimal: you have changed what it was asked for.
# 2. `--method policy_iteration`. The same plan comes out. The curve is a staircase, with a stair
#    for each policy, and it takes 776 sweeps to value iteration's 438.
# 3. `--env-kwargs '{"is_slippery": false}'`. On firm ground it always gets across, and 7 sweeps are
#    enough. Why is the start worth 0.951? Count the steps, and think of γ.
#
# All of this needed `P`, and few real problems come with one. Lesson C, `q_learning_cliff.py`,
# finds the same values by playing.
