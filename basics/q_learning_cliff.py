# %% [markdown]
"""
# Lesson C. Q-learning: learn the values by playing

The shortest way home runs along the edge of a cliff. Every step costs 1. A step over the edge
costs 100, and puts you back at the start. This time nobody gives you the rules: you find out what
an action does by taking it.

Lesson A learned from experience, and lesson B looked ahead to the next state. This lesson joins
the two. It builds three learners, Monte Carlo, SARSA and Q-learning, which differ in one line.

Book: Sutton and Barto, "Reinforcement learning: an introduction" (second edition, 2018), chapters
5 and 6. The random walk and the cliff are their examples.

    python basics/q_learning_cliff.py                  # train, test, then plot
    python basics/q_learning_cliff.py --method sarsa   # every constant is also a flag; see --help

In a few seconds you should see Q-learning find the shortest path, with a return of −13, although
it keeps falling off in training and averages only about −50 there.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium>=1.4,<1.5", "numpy>=2.1,<3", "matplotlib>=3.10,<4", "tqdm>=4.67,<5"]
# ///
from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from gymnasium.envs.toy_text import CliffWalkingEnv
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
ENV_ID: str = "CliffWalking-v1"  # any id, or my_module:Name-v0, with discrete states and actions
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
METHOD: str = "q_learning"  # or sarsa, or monte_carlo
TOTAL_STEPS: int = 50_000  # train for at least this many steps; a bigger table needs more
GAMMA: float = 0.99  # the discount; raise it to look further ahead
LEARNING_RATE: float = 0.1  # the step size; higher learns sooner, and is more swayed by luck
EPSILON: float = 0.1  # the share of random actions in training; higher explores more
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
FINAL_EPISODES: int = 200  # episodes in the final test; more gives a surer score
SEED: int = 0  # the same seed gives the same run
PICTURE: str = "q_learning_cliff.png"  # where the curve is saved, in place of any earlier one

# %% [markdown]
# ## Playing without the rules
#
# We may use only two calls. `reset()` starts an episode and gives the first state. `step(a)` takes
# an action and gives s′, r, and two ways in which the episode may have ended: `terminated`, if the
# game is over, and `truncated`, if it only ran out of time.
#
# Here is the cliff (C), with us (x) and home (T). We go up, right, and then down, over the edge.

# %%
if IN_NOTEBOOK:
    with gym.make("CliffWalking-v1", render_mode="ansi") as game:
        print(f"s = {game.reset(seed=0)[0]}\n{game.render()}", end="")
        for move, word in enumerate(["up", "right", "down"]):
            landing, paid, over, timed_out, info = game.step(move)
            print(f"{word:5}: s′ = {landing}, r = {paid}, terminated {over}")

# %% [markdown]
# ## Monte Carlo: wait and see
#
# A value is an average of G, the discounted reward that follows. So play an episode to its end,
# work out the G that followed each step, and nudge that step's estimate towards it, by lesson A's
# rule. What we nudge towards is called the **target**, y:
#
#     estimate ← estimate + α · (y − estimate)          y = Gₜ = rₜ + γ·Gₜ₊₁
#
# Averaging random trials is called **Monte Carlo**, after the casino. Its targets are right on
# average, but noisy, since each holds all the luck of the rest of the episode.


# %% exercise="updated_estimate" shared="updated_estimate"
def updated_estimate(estimate: Any, target: Any, step_size: Any) -> Any:
    """Return the estimate, moved towards the target. Each is a number, or an array of one shape."""
    return estimate + step_size * (target - estimate)


# %% exercise="rewards_to_go"
def rewards_to_go(rewards: list[float], gamma: float) -> np.ndarray:
    """Return G for each step of one episode, as (steps,)."""
    to_go, following = np.zeros(len(rewards)), 0.0
    for t in reversed(range(len(rewards))):  # backwards, so that Gₜ₊₁ is ready when Gₜ needs it
        to_go[t] = following = rewards[t] + gamma * following
    return to_go


# %% [markdown]
# ## Temporal differences: do not wait
#
# Stuck in traffic, you know that you will be late well before you arrive. In the same way, one step
# is enough for a target: the reward that came, plus our present estimate of where we landed.
#
#     y = r + γ · (1 − terminated) · V(s′)
#
# This is the inside of lesson B's Bellman equation. There we summed over all the outcomes, weighted
# by their chances. Here the game draws one outcome for us, and many small nudges do the averaging.
#
# It is called **temporal-difference (TD)** learning, and leaning on your own later estimate is
# **bootstrapping**. The target is wrong while V(s′) is, but it holds just one step's luck. Only
# `terminated` drops V(s′). After `truncated` the future was still there; we just stopped watching.


# %% exercise="td_target"
def td_target(reward: float, next_value: float, terminated: bool, gamma: float) -> float:
    """Return y for one step. Each argument is a single value."""
    return reward + gamma * (1 - terminated) * next_value


# %% [markdown]
# Race the two where we know the answer. Start in the middle of five squares, and step left or right
# at random until you drop off an end. Only the right end pays, 1, so the true values are 1/6 to
# 5/6. With the same walks and the same α, TD's quieter targets bring it much closer. (A smaller α
# would calm Monte Carlo, but also slow it down.)

# %%
if IN_NOTEBOOK:
    dice, errors = np.random.default_rng(0), np.zeros((100, 2))
    for _ in range(50):  # average over 50 learners of each kind
        by_waiting, by_td = estimates = np.full((2, 7), 0.5)  # squares 0 and 6 are the ends
        for walk in range(100):
            path = [3]
            while path[-1] not in (0, 6):
                here, there = path[-1], path[-1] + (1 if dice.random() < 0.5 else -1)
                y = td_target(there == 6, by_td[there], there in (0, 6), gamma=1)
                by_td[here] = updated_estimate(by_td[here], y, 0.05)
                path.append(there)
            for t, y in enumerate(rewards_to_go([square == 6 for square in path[1:]], gamma=1)):
                by_waiting[path[t]] = updated_estimate(by_waiting[path[t]], y, 0.05)
            errors[walk] += np.abs(estimates[:, 1:6] - np.arange(1, 6) / 6).mean(axis=1) / 50
    plt.figure(figsize=(6, 3))
    plt.plot(errors, label=["Monte Carlo", "TD"])
    plt.gca().set(xlabel="episode", ylabel="mean error of V", ylim=0)
    plt.legend()
    plt.show()

# %% [markdown]
# ## SARSA and Q-learning
#
# To choose an action from V we would need the rules, to see where each action leads. So we learn Q
# instead, in a table with a row for each state and a column for each action. Each row is one of
# lesson A's bandits, and we play it ε-greedily.
#
# That leaves a question. With a whole row of Q for s′, what is V(s′)? There are two good answers.
#
#     SARSA:       y = r + γ · (1 − terminated) · Q(s′, a′)      a′ is what we will really do next
#     Q-learning:  y = r + γ · (1 − terminated) · max Q(s′, ·)   the best that we could do next
#
# SARSA is named for the five things that it uses: s, a, r, s′, a′. It learns the values of the
# policy that it is playing, random slips and all, and so is called **on-policy**. Q-learning learns
# the values of perfect play, while it plays something else: it is **off-policy**. It is lesson B's
# value iteration, done one sampled step at a time.


# %% exercise="sarsa_target q_learning_target"
def sarsa_target(
    reward: float, next_q: np.ndarray, next_action: int, terminated: bool, gamma: float
) -> float:
    """Return y for one step. `next_q` is the row for s′, as (actions,)."""
    return td_target(reward, next_q[next_action], terminated, gamma)


def q_learning_target(reward: float, next_q: np.ndarray, terminated: bool, gamma: float) -> float:
    """Return y for one step. `next_q` is the row for s′, as (actions,)."""
    return td_target(reward, next_q.max(), terminated, gamma)


# %% [markdown]
# We have just stepped to the edge, and the dice say that our next action will be "down". SARSA
# blames the step that brought us here. Q-learning takes no notice.

# %%
if IN_NOTEBOOK:
    edge = np.array([-7.0, -5.0, -112.0, -7.0])  # Q(s′, ·) for up, right, down and left
    print("SARSA's y:     ", sarsa_target(-1, edge, next_action=2, terminated=False, gamma=1))
    print("Q-learning's y:", q_learning_target(-1, edge, terminated=False, gamma=1))

# %% [markdown]
# ## The training loop
#
# The table starts at 0. On the cliff every true value is below that, so this is lesson A's
# optimistic start, and it drives the agent to try whatever it has not tried yet.


# %% exercise="choose"
class Episode(NamedTuple):
    last_step: int
    total_reward: float
    terminated: bool


def choose(row: np.ndarray, rng: np.random.Generator) -> int:
    """Draw an ε-greedy action from one row of Q. Ties go by lot, or action 0 would win them all."""
    options = range(len(row)) if rng.random() < EPSILON else np.flatnonzero(row == row.max())
    return int(options[int(rng.random() * len(options))])


def train(env: Any, method: str, total_steps: int) -> tuple[np.ndarray, list[Episode]]:
    """Return the table Q, as (states, actions), and a record of each episode."""
    q, rng = np.zeros((env.observation_space.n, env.action_space.n)), np.random.default_rng(SEED)
    episodes, step = [], 0
    progress = tqdm(total=total_steps, unit="step", leave=False, disable=None, delay=1)
    env.reset(seed=SEED + 2**31)  # the game's luck must not be a copy of ours
    while step < total_steps:
        state, _ = env.reset()
        action, taken, rewards, ended = choose(q[state], rng), [], [], False
        while not ended:
            next_state, reward, terminated, truncated, _ = env.step(action)
            next_action = choose(q[next_state], rng)
            if method == "sarsa":
                y = sarsa_target(reward, q[next_state], next_action, terminated, GAMMA)
                q[state, action] = updated_estimate(q[state, action], y, LEARNING_RATE)
            elif method == "q_learning":
                y = q_learning_target(reward, q[next_state], terminated, GAMMA)
                q[state, action] = updated_estimate(q[state, action], y, LEARNING_RATE)
            taken.append((state, action))
            rewards.append(reward)
            state, action, ended = next_state, next_action, terminated or truncated
        if method == "monte_carlo":
            for pair, y in zip(taken, rewards_to_go(rewards, GAMMA), strict=True):
                q[pair] = updated_estimate(q[pair], y, LEARNING_RATE)
        step += len(rewards)
        episodes.append(Episode(step, sum(rewards), terminated))
        progress.update(len(rewards))
    progress.close()
    return finite("A value in the table", q), episodes


def late_return(episodes: list[Episode]) -> float:
    """Return the mean return in the last fifth of training, random actions included."""
    since = 0.8 * episodes[-1].last_step
    return float(np.mean([e.total_reward for e in episodes if e.last_step > since]))


def draw_cliff(axes: Any, q: np.ndarray, title: str) -> None:
    """Shade each square by its best Q, and show its greedy action. Red is the way home."""
    rules, route = CliffWalkingEnv().P, [36]  # only the drawing may peek at the rules
    for _ in range(48):
        route.append(rules[route[-1]][int(q[route[-1]].argmax())][0][1])
    axes.imshow(np.ma.masked_array(q.max(axis=1), np.arange(48) > 36).reshape(4, 12), alpha=0.4)
    for s in range(37):
        arrow, colour = "↑→↓←"[q[s].argmax()], "red" if s in route else "grey"
        axes.text(s % 12, s // 12, arrow, ha="center", va="center", size=16, color=colour)
    axes.text(5.5, 3, "the cliff", ha="center", va="center")
    axes.text(11, 3, "home", ha="center", va="center", size=8)
    axes.set(title=title, xticks=[], yticks=[])


# %% [markdown]
# ## Why one walks the edge
#
# Train both, and compare their routes. Q-learning's is the shortest, since a perfect walker has
# nothing to fear from an edge. But in training it is not perfect: one action in ten is random, and
# it often falls. SARSA's values include those falls, so it keeps its distance, and earns more while
# it learns. Neither is wrong. Which you want depends on whether the falls in training are real.

# %%
if IN_NOTEBOOK:
    panels = plt.subplots(2, figsize=(6, 4.5), layout="constrained")[1]
    for panel, learner in zip(panels, ["q_learning", "sarsa"], strict=True):
        with gym.make("CliffWalking-v1", max_episode_steps=1_000) as game:
            table, played = train(game, learner, 40_000)
        draw_cliff(
            panel, table, f"{learner}: {late_return(played):.0f} an episode, late in training"
        )
    plt.show()

# %% [markdown]
# ## Where tables stop working
#
# A table learns about a state only by being in it, many times. That is fine for 48 squares. But the
# next lesson balances a pole on a cart, whose state is four real numbers. We could round them, and
# give each result a row. Round coarsely, and states that need different actions share a row. Round
# finely, and we hardly ever see the same row twice:

# %%
if IN_NOTEBOOK:
    with gym.make("CartPole-v1") as game:
        visited = [game.reset(seed=0)[0]]
        for push in np.random.default_rng(0).integers(2, size=9_999):
            landing, paid, over, timed_out, info = game.step(push)
            visited.append(game.reset()[0] if over or timed_out else landing)
    for decimals in 0, 1, 2, 3:
        rows = {tuple(numbers) for numbers in np.round(visited, decimals).tolist()}
        print(f"rounded to {decimals} decimals, 10,000 states fall in {len(rows):,} rows")

# %% [markdown]
# What a table lacks is any sense that two states are *alike*, and a neural network has that. Lesson
# 1, `pg_cartpole.py`, gives one to the gradient bandit, and judges its actions by Monte Carlo.
# Lesson 2, `dqn_cartpole.py`, is this lesson's Q-learning with a network in place of the table.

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
    require_between(0, 1, "GAMMA", "LEARNING_RATE", "EPSILON")
    require_between(1, 10**7, "TOTAL_STEPS")
    methods = "q_learning", "sarsa", "monte_carlo"
    require(METHOD in methods, f"--method must be one of {', '.join(methods)}.")


def draw_curve(axes: Any, episodes: list[Episode]) -> None:
    steps, returns, _ = np.array(episodes).T
    window = max(1, len(returns) // 25)
    sums, ends = np.cumsum([0, *returns]), np.arange(1, len(returns) + 1)
    moving = (sums[ends] - sums[np.maximum(ends - window, 0)]) / np.minimum(ends, window)
    axes.plot(steps, returns, ".", color="lightgrey", markersize=3)
    axes.plot(steps, moving, label=f"average of {window:,} episodes")
    axes.set(xlabel="step", ylabel="return in training", title=METHOD)
    if (floor := np.quantile(returns, 0.03)) < np.median(returns):
        axes.set_ylim(floor, returns.max() + (returns.max() - floor) / 20)  # hide a few disasters
    axes.legend(loc="lower right")


# %% [markdown]
# ## Run it
#
# Each grey dot is one training episode, random actions included, and the line is their moving
# average. (The worst few are off the chart.) The final test is greedy: it takes the highest Q every
# time. For a bigger table, try `--env-id Taxi-v4 --total-steps 500000`.


# %%
q: np.ndarray
episodes: list[Episode]
score: float


def lesson() -> None:
    """Train, then test the greedy policy."""
    global q, episodes, score  # in a notebook they remain, for you to question
    check_settings()
    with make_env() as env:
        q, episodes = train(env, METHOD, TOTAL_STEPS)
        print(f"The last fifth of training averaged {late_return(episodes):.2f} an episode.")
        if GAMMA == 1 and not any(episode.terminated for episode in episodes):
            print("No episode terminated, so Q may never settle at a discount of 1. Lower --gamma.")
        advice = "Try more --total-steps, or another --epsilon, --learning-rate or --method."
        score = final_test(env, q, advice)
    on_cliff = ENV_ID == "CliffWalking-v1" and not ENV_KWARGS
    _, axes = plt.subplots(1 + on_cliff, figsize=(7, 6), layout="constrained", squeeze=False)
    draw_curve(axes[0, 0], episodes)
    if on_cliff:
        draw_cliff(axes[1, 0], q, "the greedy policy")
    _save_and_show()


# %% shared="main"
def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()

# %% [markdown]
# ## Try this
#
# Luck matters here, so try each with a few values of `--seed`.
#
# 1. `--method sarsa`. Training averages about −21, not −51. But the final test has no random
#    steps to be careful of, so the detour is wasted there: it scores −15 or −17, not −13.
# 2. `--epsilon 0`. With no random steps it still finds the shortest path, and then never falls. The
#    optimistic table does all the exploring. Would that work on lesson B's lake, where no true
#    value is below 0?
# 3. `--method monte_carlo`. It fails: on none of ten seeds does the greedy policy get home. It
#    learns nothing until an episode ends, so it can bump into one wall for hundreds of steps. And a
#    fall is blamed on all the steps that led up to it. Monte Carlo needs short episodes.
