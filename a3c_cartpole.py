# %% [markdown]
"""
# Lesson 3. A3C: many players, one brain

Lesson 1 learned a policy from whole episodes. Lesson 2 learned values from single steps. This
lesson joins them: a policy, the **actor**, improves on the word of a value network, the
**critic**, and so need not wait for an episode to end.

It also plays several games at once. Each **worker** is a thread with a game of its own. It copies
the shared networks, plays a little, and sends back a gradient, without waiting for the others.
That gives the name: asynchronous advantage actor-critic, A3C.

Papers: Mnih et al., "Asynchronous methods for deep reinforcement learning" (2016), and Schulman et
al., "High-dimensional continuous control using generalized advantage estimation" (2016).

    python a3c_cartpole.py                  # train, then plot
    python a3c_cartpole.py --n-workers 8    # every constant is also a flag; --help lists them
    tensorboard --logdir runs               # the losses, and the networks under "Graphs"

You should see the return climb from about 20 to 500 in about half a minute. No two runs are quite
alike, even with the same seed, because the threads take turns as the system sees fit.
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
import threading
from concurrent.futures import ThreadPoolExecutor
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

# %%
ENV_ID: str = "CartPole-v1"  # any Gymnasium id with discrete actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # fixes the first weights and each worker's luck, but not the order of threads
TOTAL_STEPS: int = 100_000  # train for at least this many environment steps, over all workers

GAMMA: float = 0.99  # the discount; raise it to look further ahead, at the price of more noise
ACTOR_UNITS: int = 200  # the width of the actor; wider can learn more, and runs slower
CRITIC_UNITS: int = 100  # the width of the critic; wider can learn more, and runs slower
ACTOR_LEARNING_RATE: float = 0.002  # the actor's step size; too high, and the policy falls apart
CRITIC_LEARNING_RATE: float = 0.005  # the critic's step size; higher keeps up with the actor
N_WORKERS: int = 3  # threads, each with its own environment; more makes gradients staler
UPDATE_GLOBAL_ITER: int = 100  # the most steps between a pull and a push; more means fewer updates
GAE_LAMBDA: float = 0.98  # 0 trusts the critic after one step; 1 gives plain n-step targets
ENTROPY_BETA: float = 0.05  # the bonus for staying undecided; more explores for longer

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
    require_between(1e-9, 1, "ACTOR_LEARNING_RATE", "CRITIC_LEARNING_RATE")
    require_between(0, 1, "GAE_LAMBDA")
    require_between(0, 1_000, "ENTROPY_BETA")
    require_between(1, 256, "N_WORKERS")
    require_between(1, 10_000, "ACTOR_UNITS", "CRITIC_UNITS", "UPDATE_GLOBAL_ITER")


# %% [markdown]
# ## The environment
#
# The same as before. It is tempting to help the agent by lifting the time limit, or by fining it
# for a fall. We do neither, because our curve would then be the score of a different game.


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
# ## The actor and the critic
#
# The actor gives one logit for each action, like the policy π(a | s) of lesson 1. The critic
# gives one number, V(s): the discounted reward that *this actor* can expect from state s. It is
# lesson 1's baseline with a larger job. Each network has one hidden layer of ReLU6, a ReLU that is
# capped at 6, so that no unit can grow without bound. The paper lets the two share their lower
# layers, which saves work on images. Kept apart, each can have its own learning rate.
#
# As in lesson 2, we play in NumPy, with a check that it matches the Keras network.


# %%
def build_network(inputs: int, hidden_units: int, outputs: int, name: str) -> keras.Model:
    """Return a network that maps (batch, inputs) to (batch, outputs)."""
    return keras.Sequential(
        [
            keras.Input((inputs,)),
            keras.layers.Dense(hidden_units, activation="relu6"),
            keras.layers.Dense(outputs),
        ],
        name=name,
    )


def numpy_forward(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    """Do what `build_network` does. `weights` is matrix, bias, matrix, bias, and so on."""
    for i in range(0, len(weights) - 2, 2):
        x = np.minimum(np.maximum(x @ weights[i] + weights[i + 1], 0), 6)
    return x @ weights[-2] + weights[-1]


def fast_forward(network: keras.Model) -> Callable[[list[np.ndarray], np.ndarray], np.ndarray]:
    """Return a function (weights, batch) -> outputs that is checked to agree with the network."""

    def keras_forward(weights: list[np.ndarray], x: np.ndarray) -> tf.Tensor:
        return network.stateless_call(weights, network.non_trainable_variables, x)[0]

    noise = np.random.default_rng(0).standard_normal
    weights = [noise(w.shape, np.float32) / w.shape[0] ** 0.5 for w in network.trainable_variables]
    sizes = np.geomspace(0.1, 30, 16, dtype=np.float32)  # small inputs and large ones
    x = sizes[:, None] * noise((16, network.input_shape[1]), np.float32)
    try:
        if np.allclose(numpy_forward(weights, x), keras_forward(weights, x), 0.005, 0.005):
            return numpy_forward
    except (ValueError, IndexError):  # the weights are not matrices and biases in turn
        pass
    print("numpy_forward no longer matches the network, so TensorFlow will play, more slowly.")
    compiled = tf.function(keras_forward, reduce_retracing=True)
    return lambda weights, x: compiled(weights, x).numpy()


def sample_action(logits: np.ndarray, rng: np.random.Generator) -> int:
    """Draw an action from softmax(logits)."""
    # Adding Gumbel noise and taking the largest picks each action with exactly its softmax
    # probability. It saves working out the probabilities at every step.
    return int((logits + rng.gumbel(size=len(logits))).argmax())


# %% [markdown]
# ## Between one step and a whole episode
#
# A worker plays a short stretch, a **rollout**, of at most `UPDATE_GLOBAL_ITER` steps. What was
# each state in it worth? REINFORCE would add up real rewards to the end of the episode, which is
# right on average, but noisy. DQN would take one real reward and then trust its network, which
# is steady, but only as right as the network. An **n-step target** lies between: use the n real
# rewards that are left in the rollout, and let the critic vouch for the state where it stopped.
#
#     yₜ = rₜ + γ·rₜ₊₁ + … + γⁿ⁻¹·rₜ₊ₙ₋₁ + γⁿ·V(sₜ₊ₙ)
#
# If the rollout stopped because the episode `terminated`, that last value is 0. If it was
# `truncated`, or the rollout was merely full, the game could have gone on, and the critic's
# estimate stands. The advantage, as in lesson 1, is how much better that was than expected:
#
#     Aₜ = yₜ − V(sₜ)
#
# ## A dial for n
#
# There is another way to write the same advantage. Call the surprise of a single step its **TD
# error**, δ (delta). Add two in a row, with the discount, and the value between them cancels:
#
#     δₜ = rₜ + γ·V(sₜ₊₁) − V(sₜ)          δₜ + γ·δₜ₊₁ = rₜ + γ·rₜ₊₁ + γ²·V(sₜ₊₂) − V(sₜ)
#
# Carry on to the rollout's end, and you have the n-step advantage: Aₜ = δₜ + γ·δₜ₊₁ + γ²·δₜ₊₂ + …
#
# Late surprises are mostly luck, and owe little to the action at t. **Generalised advantage
# estimation** (GAE) fades them out faster, by a second factor λ (`GAE_LAMBDA`):
#
#     Aₜ = δₜ + γλ·Aₜ₊₁                    yₜ = Aₜ + V(sₜ)
#
# With λ = 1 we have the n-step targets back, which is A3C as published. With λ = 0 we have the
# one-step target of lesson 2. A value a little below 1 usually beats both.


# %%
def advantages_and_targets(
    rewards: list[float], values: np.ndarray, terminated: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return A and y for one rollout. `values` has one more entry: the state where it stopped."""
    next_values = np.append(values[1:-1], 0.0 if terminated else values[-1])
    td_errors = np.array(rewards) + GAMMA * next_values - values[:-1]
    advantages = np.zeros(len(rewards), np.float32)
    following = 0.0
    for t in reversed(range(len(rewards))):
        following = td_errors[t] + GAMMA * GAE_LAMBDA * following
        advantages[t] = following
    return advantages, advantages + values[:-1]


# %% [markdown]
# ## The losses
#
# The critic is fitted to y, and the actor follows the policy gradient of lesson 1. One thing is
# new. An actor that makes up its mind too early stops trying the other action, and never learns
# that it was wrong. **Entropy**, H, measures how undecided it is: 0 when it is certain, and
# largest when all actions are equally likely. We pay it a bonus β (`ENTROPY_BETA`) for that.
#
#     H = −Σ π(a | s) · log π(a | s)
#     actor loss = −mean(log π(a | s) · A) − β · mean(H)          critic loss = mean((V(s) − y)²)
#
# A and y are made from the critic's outputs, but no gradient may flow through them. Otherwise
# the critic could lower its loss by moving the target, or bend its values to please the actor.
# We compute them in NumPy, where TensorFlow cannot follow.
#
# Rollouts differ in length, so before differentiating we multiply both means by the number of
# steps. Every step then counts the same, as in the paper. Without that, the three steps left over
# before a fall would shove the networks as hard as a hundred steps of good play.


# %%
def policy_loss(logits: tf.Tensor, actions: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    """`logits` is (batch, actions); the rest are (batch,)."""
    log_probabilities = tf.nn.log_softmax(logits)
    taken = tf.gather(log_probabilities, actions, batch_dims=1)  # from each row, its own action
    return -tf.reduce_mean(taken * advantages)


def mean_entropy(logits: tf.Tensor) -> tf.Tensor:
    """Return the mean of H over a batch. `logits` is (batch, actions)."""
    log_probabilities = tf.nn.log_softmax(logits)  # log(softmax(x)) could hit log(0)
    return -tf.reduce_mean(tf.reduce_sum(tf.exp(log_probabilities) * log_probabilities, axis=1))


def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


# %% [markdown]
# ## The global networks
#
# There is one **global** actor and one global critic, and they never play. Each worker repeats:
#
# 1. **Pull:** take the global weights as its **local** copy.
# 2. Play a rollout with the local copy.
# 3. Work out the gradients, also at the local copy.
# 4. **Push:** apply those gradients to the global networks.
#
# Other workers push between its steps 1 and 4, so its gradient is **stale**: it was right for
# weights that have since moved on. A3C accepts this. With small steps and few workers, the old
# direction is still downhill. The log shows how many pushes came between, as `staleness`.
#
# **What does asynchrony buy?** Variety. The log-probability trick needs fresh actions, so we cannot
# mix our experience in a replay buffer. Workers that are each in a different part of a different
# game give the mix instead. And no worker waits for the slowest.
#
# **What does the lock guard?** Everything that workers share. A push changes several arrays and
# the optimizers' running averages, and two at once could undo parts of each other. Even
# `run.step += 1` is a read and then a write, between which another thread may cut in. The paper
# does without a lock and puts up with the lost changes. Ours is held only briefly, never while a
# worker plays or differentiates.
#
# **Will three threads be three times as fast?** No. Python's global interpreter lock, the
# **GIL**, lets one thread at a time run Python code, and CartPole is Python code. Threads overlap
# only while one is inside TensorFlow or waiting, for a simulator or a server, say. With such an
# environment more workers do mean more speed. To fill many cores with Python you need processes.
#
# The optimizer is the paper's RMSprop. It divides each gradient by its typical size over the last
# hundred or so updates (`rho=0.99`).


# %%
Weights = tuple[list[tf.Tensor], ...]  # the actor's, then the critic's; gradients look the same


def call_with(network: keras.Model, weights: list[tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Run a network's layers with these weights in place of its own."""
    with tf.name_scope(network.name):  # draws it as one box in TensorBoard
        return network.stateless_call(weights, network.non_trainable_variables, x)[0]


class Agent:
    """The global actor and critic, and all that workers share."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        choices = gym.spaces.flatdim(env.action_space)
        self.actor = self.policy = build_network(inputs, ACTOR_UNITS, choices, "actor")
        self.critic = build_network(inputs, CRITIC_UNITS, 1, "critic")
        self.actor_optimizer = keras.optimizers.RMSprop(ACTOR_LEARNING_RATE, rho=0.99)
        self.actor_optimizer.build(self.actor.trainable_variables)
        self.critic_optimizer = keras.optimizers.RMSprop(CRITIC_LEARNING_RATE, rho=0.99)
        self.critic_optimizer.build(self.critic.trainable_variables)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "actor": self.actor,
            "critic": self.critic,
            "actor_optimizer": self.actor_optimizer,
            "critic_optimizer": self.critic_optimizer,
        }
        self.actor_forward = fast_forward(self.actor)
        self.critic_forward = fast_forward(self.critic)
        self.lock = threading.Lock()
        self.pushes = 0

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return V(s) for each observation, as (batch,)."""
        return self.critic(observations)[:, 0]

    def global_weights(self) -> Weights:
        """Return the actor's and the critic's weights as they are now."""
        networks = self.actor, self.critic
        return tuple([tf.identity(w) for w in network.trainable_variables] for network in networks)

    def gradients(self, local: Weights, rollout: list[tf.Tensor]) -> tuple[Weights, dict[str, Any]]:
        """Differentiate the losses at a worker's `local` weights, not at the global ones."""
        observations, actions, advantages, targets = rollout
        with tf.GradientTape() as tape:
            tape.watch(local)
            logits = call_with(self.actor, local[0], observations)
            values = call_with(self.critic, local[1], observations)[:, 0]
            entropy = mean_entropy(logits)
            actor_loss = policy_loss(logits, actions, advantages) - ENTROPY_BETA * entropy
            critic_loss = value_loss(values, targets)
            # The networks share no weights, so each gets the gradient of its own loss alone.
            total = (actor_loss + critic_loss) * tf.cast(tf.size(actions), tf.float32)
        signals = {"policy_loss": actor_loss, "value_loss": critic_loss, "entropy": entropy}
        return tape.gradient(total, local), signals

    def apply(self, gradients: Weights) -> Weights:
        """Apply a worker's gradients to the global networks, and return their new weights."""
        self.actor_optimizer.apply(gradients[0], self.actor.trainable_variables)
        self.critic_optimizer.apply(gradients[1], self.critic.trainable_variables)
        return self.global_weights()

    def prepare(self) -> None:
        """Record both steps as graphs, once for all workers, before any thread starts."""
        weights = self.global_weights()
        like_weights = tf.nest.map_structure(tf.TensorSpec.from_tensor, weights)
        states = tf.TensorSpec(self.actor.input_shape)
        indices, numbers = tf.TensorSpec((None,), tf.int32), tf.TensorSpec((None,))
        like_rollout = [states, indices, numbers, numbers]
        self.compiled_gradients = tf.function(self.gradients).get_concrete_function(
            like_weights, like_rollout
        )
        self.compiled_apply = tf.function(self.apply).get_concrete_function(like_weights)
        self.latest = weights

    def pull(self) -> tuple[Weights, int]:
        """Return the global weights, and how many pushes made them. Tensors never change."""
        with self.lock:
            return self.latest, self.pushes

    def push(self, gradients: Weights, pulled_at: int) -> int:
        """Update the global networks, and return how stale the gradients were."""
        with self.lock:
            self.latest = self.compiled_apply(gradients)
            self.pushes += 1
            return self.pushes - 1 - pulled_at


# %% [markdown]
# ## A worker
#
# A worker keeps its place in its own game from one rollout to the next. It pulls *before* every
# rollout, the first included, so it never plays with weights that were not once the global ones.


# %%
class Worker:
    """One thread's environment, random numbers and local copy of the weights."""

    def __init__(self, agent: Agent, run: Run, pause: threading.Event) -> None:
        self.agent, self.run, self.pause = agent, run, pause
        self.env = make_env()
        self.rng = np.random.default_rng(run.new_seed())
        self.observation = self.env.reset(seed=run.new_seed())[0]
        self.episode_return, self.episode_length = 0.0, 0

    def play(self, local: Weights) -> list[np.ndarray]:
        """Play one rollout. Return its observations, actions, advantages and targets."""
        actor_weights, critic_weights = ([w.numpy() for w in part] for part in local)
        observations, actions, rewards = [self.observation], [], []
        for _ in range(UPDATE_GLOBAL_ITER):
            logits = self.agent.actor_forward(actor_weights, self.observation[None])[0]
            actions.append(sample_action(logits, self.rng))
            with self.agent.lock:
                self.run.step += 1
            self.observation, reward, terminated, truncated, _ = self.env.step(actions[-1])
            observations.append(self.observation)
            rewards.append(float(reward))
            if terminated or truncated or self.pause.is_set():
                break

        self.episode_return += sum(rewards)
        self.episode_length += len(rewards)
        if terminated or truncated:
            with self.agent.lock:
                self.run.record_episode(self.episode_return, self.episode_length)
            self.observation, self.episode_return, self.episode_length = self.env.reset()[0], 0.0, 0

        states = np.stack(observations)  # ends with the state before the reset, as it must
        values = self.agent.critic_forward(critic_weights, states)[:, 0]
        advantages, targets = advantages_and_targets(rewards, values, terminated)
        return [states[:-1], np.array(actions, np.int32), advantages, targets]

    def work(self) -> None:
        """Pull, play, differentiate and push, until it is time to pause."""
        try:
            while not self.pause.is_set() and not self.run.evaluation_due():
                local, pulled_at = self.agent.pull()
                gradients, signals = self.agent.compiled_gradients(local, self.play(local))
                staleness = self.agent.push(gradients, pulled_at)
                with self.agent.lock:
                    self.run.log(staleness=staleness, **signals)
        finally:
            self.pause.set()  # also after an error, so that the others do not play on alone


# %% [markdown]
# ## Evaluation
#
# As in lesson 1: the global actor plays greedily.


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
# The workers do the training. The main thread only starts them, and pauses them once a second,
# or when an evaluation is due, so that `run` can look at networks that are holding still.
#
# An exception in a bare thread is printed and forgotten, and the program goes on to report
# success. A thread pool keeps it, and `result()` raises it here.


# %%
def train(agent: Agent, run: Run) -> None:
    """Let the workers loose until the run is over."""
    agent.prepare()
    with run.writer.as_default():
        tf.summary.graph(agent.compiled_gradients.graph)  # both networks and their losses

    pause = threading.Event()
    workers = [Worker(agent, run, pause) for _ in range(N_WORKERS)]
    with ThreadPoolExecutor(N_WORKERS) as pool:
        while run.keep_going():
            pause.clear()
            jobs = [pool.submit(worker.work) for worker in workers]
            pause.wait(timeout=1.0)
            pause.set()
            for job in jobs:
                job.result()


# %% [markdown]
# ## What did it learn?
#
# `learned.png` maps the global networks as training left them. The actor's map reads like lesson
# 1's: red pushes right, and blue left.
#
# For the critic's, read the colour bar first. In lesson 2 the top right and bottom left corners,
# where a fall is certain, were worth next to nothing. This critic usually rates them almost as
# highly as the middle, and is simply wrong. A good actor never goes there, and with no buffer to
# remind it, the critic has forgotten what a fall is. Trust a network only where it has had data
# lately. That is also why an on-policy agent can stumble after a long spell of perfect play.


# %%
def draw_learned(agent: Agent, path: Path) -> None:
    """Draw both networks over the pole's angle and rate of turn, with the cart at rest."""
    angles, turns = np.meshgrid(np.linspace(-0.21, 0.21, 101), np.linspace(-2, 2, 101))
    states = np.stack([0 * angles, 0 * angles, angles, turns], axis=-1, dtype=np.float32)
    right = tf.nn.softmax(agent.actor(states.reshape(-1, 4)))[:, 1].numpy().reshape(angles.shape)
    values = agent.values(states.reshape(-1, 4)).numpy().reshape(angles.shape)
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    figure.colorbar(panels[0].pcolormesh(angles, turns, right, cmap="RdBu_r", vmin=0, vmax=1))
    panels[0].set_title("the actor: π(right | s)")
    figure.colorbar(panels[1].pcolormesh(angles, turns, values))
    panels[1].set_title("the critic: V(s)")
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
# The curve mixes the episodes of all workers, in the order in which they ended. In TensorBoard,
# `entropy` starts near log 2 ≈ 0.69, a coin toss, and sinks as the actor makes up its mind. The
# actor's and the critic's losses keep lesson 1's names, `policy_loss` and `value_loss`.

# %%
LESSON = "a3c_cartpole"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}
MAY_CHANGE_ON_RESUME |= {"N_WORKERS"}


def lesson() -> None:
    """Train, then test the best policy on 100 episodes that it has never seen."""
    env = make_env()
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        train(agent, run)
    if ENV_ID == "CartPole-v1":
        run.write("learned.png", lambda path: draw_learned(agent, path))
    run.finish(evaluate(run.best_policy, range(1_000_000, 1_000_100)))


def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()

# %% [markdown]
# ## Try this
#
# 1. `--n-workers 32`. The run takes longer, not less, because of the GIL. It also learns less
#    steadily from the same number of steps: each gradient is staler by the time it is pushed.
# 2. `--gae-lambda 0`. Advantages now rest on one reward and the critic's word, and at first the
#    critic knows nothing. It gets there in the end, but much later.
# 3. `--entropy-beta 5`. The actor is paid so well for dithering that the training curve stalls
#    about halfway up. Yet the greedy evaluations often reach 500: it knows the better push, and
#    only leans towards it.
