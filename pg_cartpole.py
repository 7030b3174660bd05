# %% [markdown]
"""
# Lesson 1. REINFORCE: do more of what worked

A pole stands on a cart. Fifty times a second we must push the cart left or right, and if the pole
tips too far, the game is over. Nobody tells us which push is correct. All we get is one point for
each moment that the pole stays up.

Learning from a score, with no right answers to copy, is **reinforcement learning**. This lesson
builds its simplest method, REINFORCE, from nothing: play a few games, then make the choices that
were followed by a good score more likely. You need to know Python and what a neural network is.

Paper: Williams, "Simple statistical gradient-following algorithms for connectionist reinforcement
learning" (1992).

    python pg_cartpole.py                 # train, then plot
    python pg_cartpole.py --gamma 0.9     # every constant is also a flag; --help lists them

You should see the score climb from about 20 to the maximum of 500 in well under a minute.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.22,<2.23", "gymnasium[classic-control]>=1.4,<1.5", "numpy>=2.4,<3",
#     "matplotlib>=3.11,<4", "tqdm>=4.70,<5", "tensorboard>=2.22,<2.23",
# ]
# ///
from __future__ import annotations

import os
from typing import Any

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # hide TensorFlow's start-up messages
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # or some CPUs print a notice all the same
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # small networks are fastest on one thread
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

# %% [markdown]
# ## Constants
#
# Skim these now and come back to play with them. Each is explained where it is first used.

# %%
ENV_ID: str = "CartPole-v1"  # any Gymnasium id with discrete actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 80_000  # train for at least this many environment steps

GAMMA: float = 0.99  # the discount; raise it to look further ahead, at the price of more noise
HIDDEN_UNITS: int = 32  # the width of the networks; wider can learn more, and runs slower
LEARNING_RATE: float = 0.01  # the policy's step size; too high, and a good policy falls apart
EPISODES_PER_UPDATE: int = 8  # more gives a steadier gradient, but fewer updates
USE_BASELINE: bool = True  # compare each return with what was expected; false is noisier
BASELINE_LEARNING_RATE: float = 0.01  # the baseline's step size; higher adapts sooner
BASELINE_UPDATES: int = 10  # the baseline's updates on each batch; more keeps it current

EVAL_EVERY: int = 10_000  # steps between evaluations
EVAL_EPISODES: int = 20  # episodes in an evaluation; more picks the best policy more surely
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 20  # the window of the moving reward curve; wider is smoother


def check_settings() -> None:
    """Refuse values that make no sense. The `require` helpers are in the housekeeping cell."""
    require_between(0, 1, "GAMMA")
    require_between(0, 10**9, "SEED", "CHECKPOINT_SECONDS")
    require_between(1, 10**12, "TOTAL_STEPS", "MAX_EPISODE_STEPS", "EVAL_EVERY")
    require_between(1, 10_000, "EVAL_EPISODES", "MOVING_AVERAGE_EPISODES")
    require_between(1e-9, 1, "LEARNING_RATE", "BASELINE_LEARNING_RATE")
    require_between(1, 10_000, "HIDDEN_UNITS", "EPISODES_PER_UPDATE", "BASELINE_UPDATES")


# %% [markdown]
# ## The environment
#
# The learner is the **agent** and the game is the **environment**. They take turns:
#
# 1. The environment shows its **state** s. In CartPole that is four numbers: the cart's position
#    and speed, and the pole's angle and rate of turn. What the agent sees of the state is called
#    the **observation**. Here it sees everything, so the two words mean the same.
# 2. The agent picks an **action** a: 0 pushes left, 1 pushes right.
# 3. The environment moves on to the next state s′ and pays a **reward** r. Here r is always 1.
#
# One turn is a **step** and one game is an **episode**. An episode can end in two ways, and
# Gymnasium, the library that supplies the game, reports them apart:
#
# - `terminated`: the game itself is over. The pole fell, or the cart left the track.
# - `truncated`: we stopped watching. CartPole's time limit is 500 steps.
#
# `make_env` wraps the game so that the rest of the file can count on three things, whichever
# game you choose: an observation is a flat float32 vector, actions are numbered from 0, and
# every episode ends. You may skip its code. `Stop`, `require` and `finite` turn bad input into a
# clear message, and come from the housekeeping cell near the end.


# %%
def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat observations, actions counted from 0 and a time limit."""
    try:
        env = gym.make(ENV_ID, **ENV_KWARGS | options)
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword" not in str(error):
            raise  # a bug in the environment, so its author needs the traceback
        cure = "\nCheck --env-kwargs, and --env-id: one from your own file is my_module:Name-v0."
        cure = "" if "pip install" in str(error) else cure
        raise Stop(f"Cannot make {ENV_ID}: {error}{cure}") from None
    actions, seen = env.action_space, env.observation_space
    if not isinstance(actions, gym.spaces.Discrete):
        raise Stop(f"This lesson needs Discrete actions, not {actions}. For a Box, use DDPG.")
    require(seen.is_np_flattenable, f"Observations must have a fixed size, unlike {seen}.")
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gym.wrappers.TimeLimit(env, MAX_EPISODE_STEPS)

    def flatten(observation: Any) -> np.ndarray:
        # np.array copies: some environments hand out one array and keep changing it.
        return finite("an observation", np.array(gym.spaces.flatten(seen, observation), np.float32))

    flat = gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(seen),))
    from_zero = gym.spaces.Discrete(int(actions.n))
    env = gym.wrappers.TransformObservation(env, flatten, flat)
    env = gym.wrappers.TransformAction(env, lambda action: int(actions.start + action), from_zero)
    return gym.wrappers.TransformReward(env, lambda reward: finite("a reward", float(reward)))


# %% [markdown]
# ## The policy
#
# The agent's way of choosing is its **policy**, written π. Ours is a neural network that reads
# a state and gives one score, a **logit**, to each action. Softmax turns the logits into
# probabilities:
#
#     π(a | s) = exp(logit of a) / Σ exp(logit of each action)
#
# Read π(a | s) as "the probability of action a in state s", and Σ as "the sum of". In training
# we draw actions at random with these probabilities. That is how the agent **explores**: it can
# only find out that an action is good by trying it now and then.
#
# Feel free to change the layers. Only dropout and batch normalisation would do nothing, since we
# never call a network with `training=True`: it must be the same function in play and in learning.


# %%
def build_network(inputs: int, outputs: int) -> keras.Model:
    """Return a network that maps (batch, inputs) to (batch, outputs)."""
    return keras.Sequential(
        [
            keras.Input((inputs,)),
            keras.layers.Dense(HIDDEN_UNITS, activation="relu"),
            keras.layers.Dense(HIDDEN_UNITS, activation="relu"),
            keras.layers.Dense(outputs),
        ]
    )


# %% [markdown]
# ## How good was an action?
#
# The sum of an episode's rewards is its **return**: the score that we plot, and want to raise.
# But it is a poor way to judge a single action, which cannot have caused the rewards that came
# before it. So we credit the action at step t only with what followed, its **reward-to-go**:
#
#     Gₜ = rₜ + γ·rₜ₊₁ + γ²·rₜ₊₂ + …  =  rₜ + γ·Gₜ₊₁
#
# The **discount** γ (`GAMMA`) is a little below 1, so distant rewards, which owe less to this
# action, count for less. The agent looks about 1 / (1 − γ) steps ahead: 100, for γ = 0.99.
#
# The sum stops where the episode does. If the episode `terminated`, that is right: no reward was
# left to earn. If it was `truncated`, the sum is too small, since the pole would have stayed up,
# and the last actions of a perfect game look like the ones before a fall. REINFORCE cannot mend
# this, because it counts only rewards that it saw. It gets by, as the shortfall is the same
# whichever way it pushed. The next lesson learns to estimate the missing part.


# %%
def rewards_to_go(rewards: list[float]) -> np.ndarray:
    """Return G for each step of one episode."""
    to_go = np.zeros(len(rewards), np.float32)
    following = 0.0
    for t in reversed(range(len(rewards))):  # backwards, so that Gₜ₊₁ is ready when Gₜ needs it
        following = rewards[t] + GAMMA * following
        to_go[t] = following
    return to_go


# %% [markdown]
# ## Which way should the weights move?
#
# We want the gradient ∇ of the average G: the direction in which the policy's weights should
# move to raise it. We cannot backpropagate through the game, which is not a network. But look at
# one choice in one state, and hold all later choices fixed; they will get their own turn. Then G
# is just a number that goes with action a. The average is Σ π(a | s)·G, summed over the actions,
# and we can differentiate π. Since ∇ log π = ∇π / π,
#
#     ∇ Σ π(a | s)·G  =  Σ ∇π(a | s)·G  =  Σ π(a | s) · ∇ log π(a | s)·G
#
# The right-hand side is an average again, over actions drawn from π, and playing draws just
# those. So play, and average ∇ log π(a | s)·G over the steps. This is the **log-probability
# trick**, and the result is the **policy gradient**. In words: make each action that you took
# more likely, in proportion to how well things went afterwards.
#
# ## Better than expected?
#
# In CartPole every G is positive, so every action is made more likely, the good ones only a
# little more so. That small difference drowns in noise. It helps to subtract a **baseline**:
# the G that we usually get from this state. That is called the state's **value**, V(s), and what
# remains is the action's **advantage**:
#
#     A = G − V(s)
#
# An action that did worse than usual now becomes less likely. And on average the gradient is
# unchanged, because what we took away is Σ ∇π(a | s)·V(s) = V(s)·∇ Σ π(a | s), and probabilities
# always sum to 1, whose gradient is 0.
#
# A second network learns V by plain regression on G. Optimizers go downhill, so the policy's
# loss gets a minus sign:
#
#     policy loss = −mean(log π(a | s) · A)          value loss = mean((V(s) − G)²)
#
# Why a network, and not just each episode's mean G? Because some tasks are a single decision. In
# a one-step episode G is its own mean, so every advantage would be 0 and nothing would be learned.
#
# TensorFlow differentiates a loss by recording its calculation on a `GradientTape`.


# %%
def policy_loss(logits: tf.Tensor, actions: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    """`logits` is (batch, actions); the rest are (batch,)."""
    log_probabilities = tf.nn.log_softmax(logits)
    taken = tf.gather(log_probabilities, actions, batch_dims=1)  # from each row, its own action
    return -tf.reduce_mean(taken * advantages)


def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


# %% [markdown]
# ## The agent
#
# The agent holds the two networks, each with an Adam optimizer. `tf.function` records a Python
# function once and replays it as a graph, which is several times faster than running its
# operations one by one.


# %%
class Agent:
    """A policy, a baseline, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        self.policy = build_network(inputs, gym.spaces.flatdim(env.action_space))
        self.baseline = build_network(inputs, 1)
        self.policy_optimizer = keras.optimizers.Adam(LEARNING_RATE)
        self.policy_optimizer.build(self.policy.trainable_variables)
        self.baseline_optimizer = keras.optimizers.Adam(BASELINE_LEARNING_RATE)
        self.baseline_optimizer.build(self.baseline.trainable_variables)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "policy": self.policy,
            "baseline": self.baseline,
            "policy_optimizer": self.policy_optimizer,
            "baseline_optimizer": self.baseline_optimizer,
        }
        states = tf.TensorSpec((None, inputs))  # None: a batch of any length
        indices, numbers = tf.TensorSpec((None,), tf.int32), tf.TensorSpec((None,))
        self.probabilities = tf.function(lambda s: tf.nn.softmax(self.policy(s)), [states])
        self.learn = tf.function(self.update, [states, indices, numbers])

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return V(s) for each observation, as (batch,)."""
        return self.baseline(observations)[:, 0]

    def update(
        self, observations: tf.Tensor, actions: tf.Tensor, to_go: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """Learn from one batch of steps, and return the losses."""
        # Outside the tape, so that the advantages are plain numbers with no gradient.
        advantages = to_go - self.values(observations) if USE_BASELINE else to_go
        with tf.GradientTape() as tape:
            loss = policy_loss(self.policy(observations), actions, advantages)
        descend(self.policy_optimizer, self.policy, tape, loss)

        # The policy gets one update only: after it, these actions are no longer draws from π.
        # Regression has no such rule, so the baseline may take several.
        error = tf.constant(0.0)
        for _ in tf.range(BASELINE_UPDATES):
            with tf.GradientTape() as tape:
                error = value_loss(self.values(observations), to_go)
            descend(self.baseline_optimizer, self.baseline, tape, error)
        return {"policy_loss": loss, "value_loss": error}


# %% [markdown]
# ## Evaluation
#
# Training scores include the random tries. To see what the agent can do at its best, we let it
# play **greedily**, always taking its top-scoring action, from starting points that training
# never uses. Learning has ups and downs, so the policy that we keep is the one that evaluated
# best, which may not be the last.
#
# The episodes run side by side, so that one call to the network serves them all.


# %%
def evaluate(policy: keras.Model, seeds: range) -> dict[str, float]:
    """Play one greedy episode from each seed."""
    envs = [make_env() for _ in seeds]
    observations = np.stack([env.reset(seed=s)[0] for env, s in zip(envs, seeds, strict=True)])
    returns = np.zeros(len(envs))
    playing = set(range(len(envs)))
    while playing:
        actions = policy.predict_on_batch(observations).argmax(axis=1)
        for i in sorted(playing):
            observations[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
            returns[i] += float(reward)
            if terminated or truncated:
                playing.remove(i)
                envs[i].close()
    return {"mean_return": returns.mean(), "std_return": returns.std()}


# %% [markdown]
# ## The training loop
#
# Play a few episodes, learn from them once, throw them away, and repeat. They must go because
# the trick needs actions drawn from the *current* policy. Methods with that need are called
# **on-policy**.
#
# `run` is the bookkeeper, from the housekeeping cell. It counts steps, keeps the curves and
# supplies random numbers. `run.keep_going()` evaluates and saves a checkpoint when they are due,
# and says whether there is more to do.


# %%
def play(agent: Agent, envs: list[gym.Env[Any, Any]], run: Run) -> list[list[Any]]:
    """Play one episode in each environment. Return each as (observation, action, reward) steps."""
    observations = [env.reset(seed=run.new_seed())[0] for env in envs]
    episodes: list[list[Any]] = [[] for _ in envs]
    playing = set(range(len(envs)))
    while playing:
        probabilities = agent.probabilities(np.stack(observations)).numpy()
        for i in sorted(playing):
            action = run.rng.choice(len(probabilities[i]), p=probabilities[i])
            run.step += 1
            next_observation, reward, terminated, truncated, _ = envs[i].step(action)
            episodes[i].append((observations[i], action, reward))
            observations[i] = next_observation
            if terminated or truncated:
                playing.remove(i)
                run.record_episode(sum(r for _, _, r in episodes[i]), len(episodes[i]))
    return episodes


def train(agent: Agent, run: Run) -> None:
    """Alternate between playing and learning."""
    envs = [make_env() for _ in range(EPISODES_PER_UPDATE)]
    while run.keep_going():
        episodes = play(agent, envs, run)
        observations = np.array([s for episode in episodes for s, _, _ in episode])
        actions = np.array([a for episode in episodes for _, a, _ in episode], np.int32)
        to_go = np.concatenate([rewards_to_go([r for _, _, r in episode]) for episode in episodes])
        run.log(**agent.learn(observations, actions, to_go))


# %% [markdown]
# ## What did it learn?
#
# A curve says that the agent got better, but not how. To see that, we ask the policy about a whole
# grid of states: every angle of the pole against every rate of turn, with the cart at rest in the
# middle of the track. Positive numbers are to the right. The map is saved as `learned.png`.
#
# Red means "push right", blue "push left", and white a coin toss. Expect red above and blue below,
# with a border that slants only a little. So the agent cares less where the pole is than where it
# is going: one that leans right, but is swinging back fast, gets a push to the *left*, which stops
# it from overshooting. Nobody told the agent to look ahead like that.
#
# The map is drawn for CartPole only. For a game of your own, pick two of its numbers to vary, and
# change the `if` in `lesson`, at the end of the file.


# %%
def draw_learned(policy: keras.Model, path: Path) -> None:
    """Draw π(right | s) over the pole's angle and rate of turn."""
    angles, turns = np.meshgrid(np.linspace(-0.21, 0.21, 101), np.linspace(-2, 2, 101))
    states = np.stack([0 * angles, 0 * angles, angles, turns], axis=-1, dtype=np.float32)
    right = tf.nn.softmax(policy(states.reshape(-1, 4)))[:, 1].numpy().reshape(angles.shape)
    figure, axes = plt.subplots(figsize=(5.5, 4), layout="constrained")
    figure.colorbar(axes.pcolormesh(angles, turns, right, cmap="RdBu_r", vmin=0, vmax=1))
    axes.set_title("π(right | s)")
    figure.supxlabel("the pole's angle (radians)")
    figure.supylabel("its rate of turn (radians a second)")
    figure.savefig(path, dpi=120)


# %% [markdown]
# ## Housekeeping (safe to skip)
#
# Flags, the run folder and the plot. This cell holds no reinforcement learning, and is the same
# in every lesson.

# %%
import argparse, contextlib, json, re, shlex, signal, sqlite3, sys, time  # noqa: E401, I001
from collections.abc import Callable, Iterator
from pathlib import Path

import matplotlib.pyplot as plt
from tqdm import tqdm

IN_NOTEBOOK = "get_ipython" in vars(sys.modules["__main__"])
if IN_NOTEBOOK:
    # TensorFlow knows built-ins by their addresses. Jupyter frees one, and a method of ours that
    # lands there would fail to compile. So keep only the classes, which are never freed.
    from tensorflow.python.autograph.pyct import inspect_utils

    classes = [item for item in vars(sys.modules["builtins"]).values() if isinstance(item, type)]
    inspect_utils._BUILTIN_FUNCTION_IDS = frozenset(map(id, classes))


class Stop(Exception):
    """Stop(message) or Stop(message, exit_code): a problem that needs no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Stop(message)


def require_between(low: float, high: float, *names: str) -> None:
    for name in names:
        require(low <= globals()[name] <= high, f"{flag(name)} must be from {low:,} to {high:,}.")


def finite(name: str, value: Any) -> Any:
    if not (abs(value) < np.inf if isinstance(value, float) else np.isfinite(value).all()):
        raise FloatingPointError(f"{name} is NaN or infinite")
    return value


def flag(name: str) -> str:
    return "--" + name.lower().replace("_", "-")


def constants() -> dict[str, Any]:
    kinds = "int", "float", "float | None", "bool", "str", "dict[str, Any]"
    return {n: globals()[n] for n, kind in __annotations__.items() if n.isupper() and kind in kinds}


def convert(name: str, value: Any) -> Any:
    """Give a flag's text, or an edited constant, the type in its annotation."""
    kind, word = __annotations__[name], str(value).lower()
    if kind == "str":
        return str(value or "")
    if (kind, word) in [("bool", "true"), ("bool", "false"), ("float | None", "none")]:
        return {"true": True, "false": False, "none": None}[word]
    with contextlib.suppress(TypeError, ValueError):
        if kind.startswith("dict"):
            return {**json.loads(value if isinstance(value, str) else json.dumps(value))}
        if kind.startswith("float") and np.isfinite(float(value)):
            return float(value)
        if kind == "int" and float(value).is_integer():
            return int(float(value))
    raise Stop(f"{flag(name)} must be a valid {kind.replace('dict', 'JSON dict')}, not {value!r}.")


def launch(lesson: Callable[[], None], argv: list[str] | None) -> None:
    """Let flags override the constants, check them, and run the lesson."""
    source = "" if IN_NOTEBOOK else Path(__file__).read_text("utf-8")
    comments = dict(re.findall(r"^([A-Z_0-9]+): .*?  # (.*)", source, re.MULTILINE))
    parser = argparse.ArgumentParser(usage="%(prog)s [--help] [--FLAG X]", allow_abbrev=False)
    for name, value in (defaults := constants()).items():
        about = f"{comments.get(name, '')} [{value!r}]".replace("%", "%%")
        bare: dict[str, Any] = {"nargs": "?", "const": True} if isinstance(value, bool) else {}
        parser.add_argument(flag(name), dest=name, default=value, help=about, metavar="X", **bare)
    sys.path.append(os.getcwd())  # so that my_module:Name-v0 is found in the current folder
    try:
        given = vars(parser.parse_args((argv or []) if IN_NOTEBOOK else argv))
        globals().update({name: convert(name, value) for name, value in given.items()})
        check_settings()
        lesson()
    except Stop as stop:
        if IN_NOTEBOOK:
            raise stop from None
        parser.exit(stop.args[1] if len(stop.args) > 1 else 2, f"{stop.args[0]}\n")
    finally:
        globals().update(defaults if IN_NOTEBOOK else {})  # there, flags must not outlast a run


class Run:
    """One run's folder, clock and curves. Each item of `saved` has a list of `variables`."""

    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        self.policy, self.best_policy = policy, keras.models.clone_model(policy)
        self.saved = saved | {"best_policy": self.best_policy}
        self.goal, self.keep_best = getattr(env_spec, "reward_threshold", None), True
        self.task = constants().get("ENV_ID")
        self.words = "environment steps", "return", "training episode"  # the plot's x, y and dots
        self.step, self.seconds, self.interrupted = 0, 0.0, 0
        self.episodes: list[Any] = []
        self.evaluations: list[Any] = []
        self.signals: dict[str, list[float]] = {}
        new = f"runs/{LESSON}_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(2).hex()}"
        self.folder = Path(RUN_DIR or new).expanduser()
        self.settings: dict[str, Any] = {"format": 1, "lesson": LESSON, "constants": constants()}
        self.settings["versions"] = {m.__name__: m.__version__ for m in (tf, keras, gym, np)}
        kinds = re.compile(r'(?:"keras.layers", "class_name"|"activation"): "(\w+)"')
        self.settings["networks"] = {
            name: kinds.findall(item.to_json()) + [list(weight.shape) for weight in item.weights]
            for name, item in saved.items()
            if isinstance(item, keras.Model)
        }

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Open the folder before the training loop, and save everything after it."""
        with contextlib.ExitStack() as cleanup:
            try:
                self.open(cleanup)
            except Exception as error:
                why = error if isinstance(error, Stop) else f"it is damaged or unusable ({error})"
                why = "another run is using it" if "database is locked" in str(error) else why
                raise Stop(f"Cannot use {self.folder}: {why}\nOr use a new --run-dir.") from None
            for number in signal.SIGINT, signal.SIGTERM:
                cleanup.callback(signal.signal, number, signal.signal(number, self.interrupt))
            self.save()
            self.writer = tf.summary.create_file_writer(str(self.folder), flush_millis=5_000)
            cleanup.callback(self.writer.close)
            self.bar = cleanup.enter_context(tqdm(total=TOTAL_STEPS, ascii=True, mininterval=0.25))
            self.rng = np.random.default_rng([SEED, self.step])
            self.started = time.perf_counter() - self.seconds
            try:
                yield
                self.save()
            except FloatingPointError as error:
                kept = f"The last good checkpoint is in {self.folder}."
                raise Stop(f"Stopped at step {self.step}: {error}. {kept}", 1) from None
            self.write("reward.png", self.plot)
        if self.interrupted:
            again = f"the same command with --run-dir {shlex.quote(str(self.folder))}"
            raise Stop(f"Saved at step {self.step}. To go on, run {again}", 128 + self.interrupted)

    def interrupt(self, number: int, frame: object) -> None:
        self.interrupted = number  # the loop stops at its next safe point...
        signal.signal(signal.SIGINT, signal.default_int_handler)  # ...or on a second Ctrl-C

    def open(self, cleanup: contextlib.ExitStack[Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = self.folder / "settings.json"
        require(not any(self.folder.glob("[!.]*")) or settings.exists(), "it holds other files")
        lock = sqlite3.connect(self.folder / ".lock", timeout=0)  # a lock that dies with us
        cleanup.callback(lock.close)
        lock.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")
        if not settings.exists():
            return
        old = json.loads(settings.read_text("utf-8"))
        require(old["format"] == 1 and old["lesson"] == LESSON, "another lesson or format made it")
        changed = [
            f"{flag(name)} {shlex.quote(value if isinstance(value, str) else json.dumps(value))}"
            for name, value in old["constants"].items()
            if name not in MAY_CHANGE_ON_RESUME and constants().get(name, value) != value
        ]
        require(not changed, f"to go on with its run, add {' '.join(changed)}")
        for name, layers in self.settings["networks"].items():
            require(old["networks"][name] == layers, f"its {name} network differs from this one")
        if list(self.folder.glob("[!.]*")) != [settings]:  # else it died before its first save
            with np.load(self.folder / "checkpoint.npz") as file:
                for key, v in self.variables().items():
                    np.copyto(v, file[key]) if isinstance(v, np.ndarray) else v.assign(file[key])
                progress = json.loads(file["progress"].item())
            self.step, self.seconds, self.episodes, self.evaluations = progress

    def variables(self) -> dict[str, Any]:
        return {f"{n}/{i}": v for n, x in self.saved.items() for i, v in enumerate(x.variables)}

    def write(self, name: str, save: Callable[[Path], object]) -> None:
        """Write beside the file, then rename, so that a crash leaves the old one or the new."""
        partial = self.folder / f".partial.{name}"
        try:
            save(partial)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(self.folder / name)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise Stop(f"Cannot write {self.folder / name}: {error}", 1) from None

    def save(self) -> None:
        if not (self.evaluations and self.keep_best):
            self.best_policy.set_weights(self.policy.get_weights())
        arrays: Any = {k: finite(k, np.asarray(v)) for k, v in self.variables().items()}
        progress = json.dumps([self.step, self.seconds, self.episodes, self.evaluations]).encode()
        self.write("settings.json", lambda p: p.write_text(json.dumps(self.settings, indent=1)))
        self.write("checkpoint.npz", lambda p: np.savez(p, progress=progress, **arrays))
        self.write("policy.keras", self.best_policy.save)
        self.write_csv("episodes.csv", "episode,step,return,length,seconds", self.episodes)
        self.write_csv("evaluations.csv", "step,seconds,mean_return,std_return", self.evaluations)
        self.next_save = time.monotonic() + CHECKPOINT_SECONDS

    def write_csv(self, name: str, header: str, rows: list[Any]) -> None:
        self.write(name, lambda p: np.savetxt(p, rows, "%.12g", ",", header=header, comments=""))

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
        if self.bar.update(min(self.step, TOTAL_STEPS) - self.bar.n) or now:
            with self.writer.as_default(self.step):
                for name in list(self.signals):
                    tf.summary.scalar(name, np.mean(self.signals.pop(name)))

    def evaluation_due(self) -> bool:
        last = self.evaluations[-1][0] if self.evaluations else 0
        return self.step // EVAL_EVERY > last // EVAL_EVERY or last < TOTAL_STEPS <= self.step

    def keep_going(self) -> bool:
        if self.evaluation_due() and not self.interrupted:
            seconds = round(time.perf_counter() - self.started, 3)
            scores = evaluate(self.policy, range(EVAL_EPISODES))
            self.started = time.perf_counter() - seconds  # evaluating is off the clock
            self.log(True, **{f"evaluation/{name}": score for name, score in scores.items()})
            if all(scores["mean_return"] >= row[2] for row in self.evaluations):
                self.best_policy.set_weights(self.policy.get_weights())
            self.evaluations += [[self.step, seconds, scores["mean_return"], scores["std_return"]]]
            self.bar.set_postfix(evaluation=f"{scores['mean_return']:.1f}")
        if time.monotonic() >= self.next_save:
            self.save()
        solved = STOP_AT_RETURN is not None and any(
            e[2] >= STOP_AT_RETURN for e in self.evaluations
        )
        return not (self.interrupted or solved or self.step >= TOTAL_STEPS)

    def plot(self, path: Path) -> None:
        _, steps, returns, _, _ = np.reshape(self.episodes, (-1, 5)).T
        window = MOVING_AVERAGE_EPISODES
        moving = [returns[max(0, i + 1 - window) : i + 1].mean() for i in range(len(returns))]
        axes = plt.figure(figsize=(8, 4.5), layout="constrained").gca()
        axes.plot(steps, returns, ".", color="0.75", markersize=3, label=self.words[2])
        last = np.diff(steps, append=np.inf) > 0  # of the episodes that share a step
        axes.plot(steps[last], np.array(moving)[last], lw=2, label=f"moving average of {window}")
        axes.plot(*np.reshape(self.evaluations, (-1, 4)).T[[0, 2]], "o", label="evaluation")
        if self.goal is not None:
            axes.axhline(self.goal, color="green", linestyle="--", linewidth=1, label="goal")
        axes.set_title(f"{LESSON} on {self.task}", parse_math=False)
        axes.set(xlabel=self.words[0], ylabel=self.words[1])
        axes.figure.legend(loc="outside lower center", ncols=4, frameon=False)
        plt.savefig(path, dpi=120)

    def finish(self, scores: dict[str, float]) -> None:
        report = ", ".join(f"{name.replace('_', ' ')} {x:.2f}" for name, x in scores.items())
        text = f"Best policy on fresh episodes: {report}\nThe plot and the run are in {self.folder}"
        print(text.encode("ascii", "backslashreplace").decode())
        if IN_NOTEBOOK or (sys.stdout.isatty() and plt.get_backend().lower() != "agg"):
            plt.show()


# %% [markdown]
# ## Run it
#
# In the plot, `reward.png`, each grey dot is one training episode's return. The line is their
# moving average, which by custom is called the reward curve. Large dots are greedy evaluations.
# Afterwards, `python tools/watch.py RUN_DIR --render` shows the agent at play.

# %%
LESSON = "pg_cartpole"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


def lesson() -> None:
    """Train, then test the best policy on 100 episodes that it has never seen."""
    env = make_env()
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        train(agent, run)
    if ENV_ID == "CartPole-v1":
        run.write("learned.png", lambda path: draw_learned(run.best_policy, path))
    run.finish(evaluate(run.best_policy, range(1_000_000, 1_000_100)))


def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()

# %% [markdown]
# ## Try this
#
# Change the constant, or pass the flag. One run proves little in reinforcement learning, so try
# each with a few values of `--seed`, and draw them together with `tools/compare.py`.
#
# 1. `--use-baseline false`. The gradient is the same on average, but noisier, and luck starts to
#    matter. Some seeds still reach 500, while others stall far below it.
# 2. `--gamma 0.5`. The agent now looks about two steps ahead, so it hears of a fall only when it is
#    nearly too late. It learns more slowly, and tends to lose what it has learned.
# 3. `--learning-rate 0.1`. One big step can wreck a good policy, and the wrecked policy then
#    collects the next batch. The curve lurches, and on most seeds never reaches the top.
