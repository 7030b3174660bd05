# %% [markdown]
"""
# Lesson 5. PPO: reuse your experience, but do not stray

A3C (lesson 3) takes one gradient step on a rollout and must then throw it away, because the
policy that played it is gone. Proximal policy optimisation, PPO, takes dozens. It gets away with
this by keeping the new policy *proximal*: close to the one that played.

The lesson also brings policy gradients to continuous actions. The pole is the same, but the agent
now chooses how hard to push. Discrete actions work too.

Paper: Schulman et al., "Proximal policy optimization algorithms" (2017).

    python ppo_continuous_cartpole.py                  # train, then plot; --help lists the flags
    python ppo_continuous_cartpole.py --objective kl   # the paper's other way of staying close

You should see the return climb from about 25 to 500 in about twenty seconds.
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

import math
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
from gymnasium.envs.classic_control import CartPoleEnv

# %% [markdown]
# ## Constants

# %%
ENV_ID: str = "ContinuousCartPole-v0"  # or any id with Discrete or bounded Box actions
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 60_000  # train for at least this many environment steps

GAMMA: float = 0.99  # the discount; raise it to look further ahead, at the price of more noise
GAE_LAMBDA: float = 0.95  # 0 trusts the critic after one step; 1 gives plain n-step targets
HIDDEN_UNITS: int = 64  # the width of the networks; wider can learn more, and runs slower
LEARNING_RATE: float = 0.001  # the step size of both networks; higher strays further
N_ENVS: int = 8  # environments played side by side; more gives a more varied rollout
ROLLOUT_STEPS: int = 128  # steps of each environment in one rollout; more is steadier
EPOCHS: int = 10  # passes over each rollout; more gets more out of it, and strays further
BATCH_SIZE: int = 128  # steps in one update; more is steadier, and means fewer updates
OBJECTIVE: str = "clip"  # how to stay close to the policy that played: clip or kl
CLIP_RANGE: float = 0.2  # clip: how far a probability ratio may usefully move from 1
KL_TARGET: float = 0.01  # kl: how far each rollout should move the policy; higher is bolder
ENTROPY_BETA: float = 0.0  # the bonus for staying undecided; more explores for longer

EVAL_EVERY: int = 10_000  # steps between evaluations
EVAL_EPISODES: int = 10  # episodes in an evaluation; more picks the best policy more surely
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
    require_between(1e-9, 1, "LEARNING_RATE")
    require_between(0, 1, "GAE_LAMBDA")
    require_between(0, 1_000, "CLIP_RANGE", "KL_TARGET", "ENTROPY_BETA")
    require_between(1, 10_000, "HIDDEN_UNITS", "N_ENVS", "ROLLOUT_STEPS", "EPOCHS")
    require_between(2, N_ENVS * ROLLOUT_STEPS, "BATCH_SIZE")
    require(OBJECTIVE in ("clip", "kl"), "--objective must be clip or kl.")


# %% [markdown]
# ## The environment
#
# CartPole pushes with a fixed force of 10 newtons. A small wrapper lets the agent choose any
# force from −10 to 10 instead, as a number from −1 to 1. `make_env` joins those of lessons 1 and
# 4, since this lesson takes both kinds of action.


# %%
class ContinuousCartPole(gym.ActionWrapper[Any, Any, Any]):
    """CartPole, where the action's sign is the direction of the push and its size the force."""

    def __init__(self, **options: Any) -> None:
        self.cart = CartPoleEnv(**options)
        super().__init__(self.cart)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (1,))

    def action(self, action: np.ndarray) -> int:
        self.cart.force_mag = 10.0 * abs(float(action[0]))
        return int(action[0] > 0)


OWN_ENV = gym.envs.registration.EnvSpec(
    "ContinuousCartPole-v0",
    lambda **options: ContinuousCartPole(**options),  # gym.make takes no bare wrapper class
    reward_threshold=475,
    max_episode_steps=500,
)


def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat observations, plain actions and a time limit."""
    try:
        env = gym.make(OWN_ENV if OWN_ENV.id == ENV_ID else ENV_ID, **ENV_KWARGS | options)
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword" not in str(error):
            raise  # a bug in the environment, so its author needs the traceback
        cure = "\nCheck --env-kwargs, and --env-id: one from your own file is my_module:Name-v0."
        cure = "" if "pip install" in str(error) else cure
        raise Stop(f"Cannot make {ENV_ID}: {error}{cure}") from None
    actions, seen = env.action_space, env.observation_space
    require(seen.is_np_flattenable, f"Observations must have a fixed size, unlike {seen}.")
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gym.wrappers.TimeLimit(env, MAX_EPISODE_STEPS)

    if isinstance(actions, gym.spaces.Discrete):
        first, from_zero = actions.start, gym.spaces.Discrete(int(actions.n))
        env = gym.wrappers.TransformAction(env, lambda action: int(first + action), from_zero)
    elif isinstance(actions, gym.spaces.Box) and np.issubdtype(actions.dtype, np.floating):
        low, high = actions.low, actions.high
        widest = float(np.abs([low, high]).max())  # float32's limit is no true bound
        require(widest < 1e30, f"Actions need real bounds, unlike {actions}. Set low and high.")

        def unflatten(action: np.ndarray) -> np.ndarray:
            return action.reshape(low.shape).astype(low.dtype).clip(low, high)

        env = gym.wrappers.TransformAction(env, unflatten, gym.spaces.flatten_space(actions))
    else:
        raise Stop(f"Actions must be Discrete, or a Box of real numbers, not {actions}.")

    def flatten(observation: Any) -> np.ndarray:
        # np.array copies: some environments hand out one array and keep changing it.
        return finite("an observation", np.array(gym.spaces.flatten(seen, observation), np.float32))

    flat = gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(seen),))
    env = gym.wrappers.TransformObservation(env, flatten, flat)
    return gym.wrappers.TransformReward(env, lambda reward: finite("a reward", float(reward)))


# %% [markdown]
# ## Putting observations on one scale
#
# The pole's angle stays within ±0.2, while a speed may reach 3. A network learns best when all
# its inputs are about 1 in size, so we keep a running mean and variance of all that we have seen:
#
#     scaled = (observation − mean) / √variance,  clipped to ±10
#
# Those statistics are part of the policy. Lose them, and the weights mean nothing; let an
# evaluation update them, and the test changes what it tests. So they change only between
# rollouts, and a frozen copy is the first layer of the policy that we evaluate and save.


# %%
class Scaler:
    """A running mean and variance, and a Keras layer that holds a frozen copy."""

    def __init__(self, inputs: int) -> None:
        self.count, self.mean, self.variance = np.array(0), np.zeros(inputs), np.ones(inputs)
        self.variables = [self.count, self.mean, self.variance]  # always changed in place
        # Batch normalisation that is never trained is just this formula with stored statistics.
        self.layer = keras.layers.BatchNormalization(
            epsilon=1e-8, center=False, scale=False, trainable=False
        )

    def update(self, observations: np.ndarray) -> None:
        """Pool the statistics so far with those of a new batch."""
        self.count += len(observations)
        share = len(observations) / self.count
        shift = observations.mean(axis=0, dtype=float) - self.mean
        self.variance += share * (observations.var(axis=0, dtype=float) - self.variance)
        self.variance += share * (1 - share) * shift**2  # the spread between the two means
        self.mean += share * shift
        self.layer.set_weights([self.mean, self.variance])

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        scaled = (observations - self.mean) / np.sqrt(self.variance + 1e-8)
        return scaled.clip(-10, 10).astype(np.float32)


# %% [markdown]
# ## The actor and the critic
#
# Two plain networks, as in A3C: the actor gives π(a | s) and the critic V(s). Both read scaled
# observations, and play in NumPy as in lesson 2. Like the paper, we use tanh in place of ReLU. An
# average observation is scaled to all zeros, and a new ReLU network passes no gradient there.


# %%
def build_network(inputs: int, outputs: int) -> keras.Model:
    """Return a network that maps (batch, inputs) to (batch, outputs)."""
    return keras.Sequential(
        [
            keras.Input((inputs,)),
            keras.layers.Dense(HIDDEN_UNITS, activation="tanh"),
            keras.layers.Dense(HIDDEN_UNITS, activation="tanh"),
            keras.layers.Dense(outputs),
        ]
    )


def numpy_forward(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    """Do what `build_network` does. `weights` is matrix, bias, matrix, bias, and so on."""
    for i in range(0, len(weights) - 2, 2):
        x = np.tanh(x @ weights[i] + weights[i + 1])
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


# %% [markdown]
# ## Two kinds of policy
#
# For discrete actions the actor gives logits, as before. For continuous ones it gives the mean m
# of a Gaussian, whose spread σ is a learned weight that is the same in every state. The agent
# draws a from it, and π(a | s) is now a **density**: the height of the bell curve at a. A narrow
# curve is tall, so unlike a probability it can exceed 1.
#
#     log π(a | s) = −((a − m) / σ)² / 2 − log σ − a constant,  summed over the action's parts
#
# As in lesson 4, the agent thinks in actions from −1 to 1. A draw may fall outside, so the
# environment gets it clipped. We learn from the unclipped one, since that is what π drew.
#
# PPO also needs to say how far the policy has moved from π_old, the one that played. The **KL
# divergence** says how much more likely π_old finds its own actions than π does, measured in logs:
#
#     KL = mean of (log π_old(a | s) − log π(a | s)),  for a drawn from π_old
#
# It is 0 for equal policies and positive otherwise. Both kinds have an exact formula for it. Each
# class below works on a batch of `parameters`, one row for each state, and returns (batch,).


# %%
class Categorical:
    """A choice among a few actions. Its parameters are logits."""

    def sample(self, logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)  # lesson 3's way to draw

    def log_probability(self, logits: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.nn.log_softmax(logits), tf.cast(actions, tf.int32), batch_dims=1)

    def entropy(self, logits: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_sum(tf.nn.softmax(logits) * tf.nn.log_softmax(logits), axis=1)

    def kl(self, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        gaps = tf.nn.log_softmax(old) - tf.nn.log_softmax(new)
        return tf.reduce_sum(tf.nn.softmax(old) * gaps, axis=1)


class Gaussian:
    """A bell curve for each part of the action. Its parameters are all m, then all log σ."""

    def sample(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, log_spread = np.hsplit(parameters, 2)
        return mean + np.exp(log_spread) * rng.standard_normal(mean.shape)

    def log_probability(self, parameters: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        mean, log_spread = tf.split(parameters, 2, axis=1)
        z = (actions - mean) / tf.exp(log_spread)
        return tf.reduce_sum(-0.5 * z**2 - log_spread - 0.5 * math.log(2 * math.pi), axis=1)

    def entropy(self, parameters: tf.Tensor) -> tf.Tensor:
        _, log_spread = tf.split(parameters, 2, axis=1)
        return tf.reduce_sum(log_spread + 0.5 * math.log(2 * math.pi * math.e), axis=1)

    def kl(self, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        old_mean, old_log_spread = tf.split(old, 2, axis=1)
        mean, log_spread = tf.split(new, 2, axis=1)
        misfit = (tf.exp(2 * old_log_spread) + (old_mean - mean) ** 2) / tf.exp(2 * log_spread)
        return tf.reduce_sum(log_spread - old_log_spread + (misfit - 1) / 2, axis=1)


def action_range(env: gym.Env[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the radius of each action's range."""
    assert isinstance(env.action_space, gym.spaces.Box)
    low, high = env.action_space.low.astype(float), env.action_space.high.astype(float)
    return (high + low) / 2, (high - low) / 2


def build_policy(scaler: Scaler, actor: keras.Model, env: gym.Env[Any, Any]) -> keras.Model:
    """Return the greedy policy: from raw observations to logits, or to real actions."""
    x = keras.Input(actor.input_shape[1:])
    outputs = actor(keras.ops.clip(scaler.layer(x), -10, 10))
    if isinstance(env.action_space, gym.spaces.Box):
        centre, radius = action_range(env)
        stretch = keras.layers.Rescaling(radius.tolist(), offset=centre.tolist())
        outputs = stretch(keras.ops.clip(outputs, -1, 1))
    return keras.Model(x, outputs)


# %% [markdown]
# ## Advantages
#
# GAE, from lesson 3. The one difference is that a rollout now has a fixed length, so episodes may
# end in the middle of it. Each kind of ending has its own effect:
#
#     δₜ = rₜ + γ·(1 − terminated)·V(s′ₜ) − V(sₜ)          Aₜ = δₜ + γλ·(1 − ended)·Aₜ₊₁
#
# Only `terminated` removes the value of the next state. But `ended`, which is either kind, cuts
# the chain of surprises, since the step that follows belongs to another episode.


# %%
def advantages_and_targets(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    ended: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return A and the critic's target y = A + V(s). Everything is (steps, environments)."""
    td_errors = rewards + GAMMA * (1.0 - terminated) * next_values - values
    advantages = np.zeros_like(td_errors)
    following = 0.0
    for t in reversed(range(len(rewards))):
        following = td_errors[t] + GAMMA * GAE_LAMBDA * (1.0 - ended[t]) * following
        advantages[t] = following
    return advantages, advantages + values


# %% [markdown]
# ## Learning from a policy that is gone
#
# After one update, the rollout's actions are no longer draws from π. We can make up for that by
# weighting each with how much more, or less, likely it has become. This is the **ratio** ρ (rho):
#
#     ρ = π(a | s) / π_old(a | s)          gain = mean(ρ · A)
#
# While the policy is unchanged ρ is 1, and the gain's gradient is the policy gradient of lesson 1.
# (Updating the scaler is a change too, and ρ allows for it.) But climb the gain for long, and the
# actor stakes everything on a few lucky actions, and ends up in states about which the rollout
# says nothing. The paper offers two brakes.
#
# **Clipping** stops paying once the ratio has moved by more than ε (`CLIP_RANGE`; no relation to
# DQN's ε). The `min` makes that one-sided: a move in the wrong direction is always charged in full.
# This takes away the reason to go further; it does not forbid it.
#
#     actor loss = −mean(min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A))
#
# **The KL penalty** charges for distance itself. No fixed weight w suits a whole run, so after
# each rollout we double it if the policy moved too far, and halve it if it hardly moved.
#
#     actor loss = −mean(ρ·A) + w · mean(KL)
#
# Either way, we add A3C's entropy bonus, now as a term of its own, and the critic's loss:
#
#     total = actor loss − β · mean(H) + mean((V(s) − y)²)


# %%
def clipped_loss(ratios: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    """Both are (batch,)."""
    clipped = tf.clip_by_value(ratios, 1.0 - CLIP_RANGE, 1.0 + CLIP_RANGE)
    return -tf.reduce_mean(tf.minimum(ratios * advantages, clipped * advantages))


def penalised_loss(
    ratios: tf.Tensor, advantages: tf.Tensor, kl: tf.Tensor, weight: tf.Tensor
) -> tf.Tensor:
    """`weight` is one number; the rest are (batch,)."""
    return -tf.reduce_mean(ratios * advantages) + weight * tf.reduce_mean(kl)


def adapted_weight(weight: float, kl: float) -> float:
    """Return w for the next rollout. The bounds keep it within reach of a few doublings."""
    if kl > 1.5 * KL_TARGET:
        return min(2 * weight, 1e3)
    if kl < KL_TARGET / 1.5:
        return max(weight / 2, 1e-3)
    return weight


def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


# %% [markdown]
# ## The agent
#
# All the updates on one rollout form one compiled burst, as in lesson 2. The actor's last layer
# starts a hundred times smaller than usual, so that the first policy has no opinions.


# %%
class Agent:
    """A scaler, an actor, a critic, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        outputs = gym.spaces.flatdim(env.action_space)
        self.continuous = isinstance(env.action_space, gym.spaces.Box)
        self.distribution = Gaussian() if self.continuous else Categorical()
        self.scaler = Scaler(inputs)
        self.actor = build_network(inputs, outputs)
        self.actor.layers[-1].set_weights([0.01 * w for w in self.actor.layers[-1].get_weights()])
        self.critic = build_network(inputs, 1)
        self.policy = build_policy(self.scaler, self.actor, env)
        self.extras = keras.layers.Layer()  # a layer that holds two weights and does nothing
        self.log_spread = self.extras.add_weight((outputs,), "zeros", trainable=self.continuous)
        self.kl_weight = self.extras.add_weight((), "ones", trainable=False)
        parts = self.actor, self.critic, self.extras
        self.trained = [w for part in parts for w in part.trainable_variables]
        self.optimizer = keras.optimizers.Adam(LEARNING_RATE)  # Adam treats each weight apart
        self.optimizer.build(self.trained)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "actor": self.actor,
            "critic": self.critic,
            "scaler": self.scaler,
            "scaler_layer": self.scaler.layer,
            "extras": self.extras,
            "optimizer": self.optimizer,
        }
        self.actor_forward = fast_forward(self.actor)
        self.critic_forward = fast_forward(self.critic)
        self.learn = tf.function(self.burst, jit_compile=True)

    def values(self, observations: np.ndarray) -> np.ndarray:
        """Return V(s) for each raw observation, as (batch,)."""
        weights = [w.numpy() for w in self.critic.trainable_variables]
        return self.critic_forward(weights, self.scaler(observations))[:, 0]

    def parameters(self, scaled: tf.Tensor) -> tf.Tensor:
        """Return the policy's distribution in each state."""
        outputs = self.actor(scaled)
        if not self.continuous:
            return outputs
        return tf.concat([outputs, tf.zeros_like(outputs) + self.log_spread], axis=1)

    def update(self, batch: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Take one gradient step on a batch of steps."""
        scaled, actions, old, advantages, targets = batch
        with tf.GradientTape() as tape:
            new, log_pi = self.parameters(scaled), self.distribution.log_probability
            ratios = tf.exp(log_pi(new, actions) - log_pi(old, actions))
            if OBJECTIVE == "clip":
                actor_loss = clipped_loss(ratios, advantages)
            else:
                kl = self.distribution.kl(old, new)
                actor_loss = penalised_loss(ratios, advantages, kl, self.kl_weight)
            entropy = tf.reduce_mean(self.distribution.entropy(new))
            critic_loss = value_loss(self.critic(scaled)[:, 0], targets)
            total = actor_loss - ENTROPY_BETA * entropy + critic_loss
        self.optimizer.apply(tape.gradient(total, self.trained), self.trained)
        return {"policy_loss": actor_loss, "value_loss": critic_loss, "entropy": entropy}

    def burst(self, rollout: list[tf.Tensor], batches: tf.Tensor) -> dict[str, tf.Tensor]:
        """Run one update for each row of step numbers in `batches`. Return the last signals."""
        signals = {"policy_loss": 0.0, "value_loss": 0.0, "entropy": 0.0}
        for rows in batches:
            signals = self.update([tf.gather(column, rows) for column in rollout])
        scaled, _, old, _, _ = rollout
        return signals | {"kl": tf.reduce_mean(self.distribution.kl(old, self.parameters(scaled)))}


# %% [markdown]
# ## Evaluation
#
# Greedy play takes the top logit, or the Gaussian's mean.


# %%
def evaluate(policy: keras.Model, seeds: range) -> dict[str, float]:
    """Play one greedy episode from each seed."""
    envs = [make_env() for _ in seeds]
    observations = np.stack([env.reset(seed=s)[0] for env, s in zip(envs, seeds, strict=True)])
    returns = np.zeros(len(envs))
    playing = set(range(len(envs)))
    while playing:
        outputs = policy.predict_on_batch(observations)
        discrete = isinstance(envs[0].action_space, gym.spaces.Discrete)
        actions = outputs.argmax(axis=1) if discrete else outputs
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
# There are no threads: `N_ENVS` environments step together, which gives A3C's variety without its
# stale gradients. For each step we also record the distribution that the action came from: π_old.
#
# Each environment plays `ROLLOUT_STEPS` steps, which is lesson 3's `UPDATE_GLOBAL_ITER`. We then go
# over the rollout `EPOCHS` times. Each such pass, an **epoch**, shuffles its steps into batches of
# `BATCH_SIZE`. First, though, we **standardise** the rollout's advantages to mean 0 and spread 1.
# Then the same w and β work whether the rewards are large or small.


# %%
class Player:
    """The environments, and where each one's episode has got to."""

    def __init__(self, run: Run) -> None:
        self.envs = [make_env() for _ in range(N_ENVS)]
        self.observations = np.stack([env.reset(seed=run.new_seed())[0] for env in self.envs])
        self.returns, self.lengths = [0.0] * N_ENVS, [0] * N_ENVS

    def step(self, i: int, action: Any, run: Run) -> tuple[Any, ...]:
        """Step one environment, and reset it if need be. Return r, s′, terminated and ended."""
        run.step += 1
        next_observation, reward, terminated, truncated, _ = self.envs[i].step(action)
        self.observations[i] = next_observation
        self.returns[i] += float(reward)
        self.lengths[i] += 1
        if terminated or truncated:
            run.record_episode(self.returns[i], self.lengths[i])
            self.observations[i], self.returns[i], self.lengths[i] = self.envs[i].reset()[0], 0.0, 0
        return reward, next_observation, terminated, terminated or truncated

    def play(self, agent: Agent, run: Run) -> list[np.ndarray]:
        """Return s, a, π_old, r, s′, terminated and ended, with one row for each step played."""
        weights = [w.numpy() for w in agent.actor.trainable_variables]
        if agent.continuous:
            centre, radius = action_range(self.envs[0])
            log_spreads = np.tile(agent.log_spread.numpy(), (N_ENVS, 1))
        steps = []
        for _ in range(ROLLOUT_STEPS):
            observations = self.observations.copy()
            old = agent.actor_forward(weights, agent.scaler(observations))
            old = np.hstack([old, log_spreads]) if agent.continuous else old
            actions = agent.distribution.sample(old, run.rng)
            sent = centre + radius * actions if agent.continuous else actions  # make_env clips
            for i in range(N_ENVS):
                steps.append((observations[i], actions[i], old[i], *self.step(i, sent[i], run)))
        return [np.array(column, np.float32) for column in zip(*steps, strict=True)]


def shuffled_batches(rng: np.random.Generator) -> np.ndarray:
    """Return step numbers as (updates, BATCH_SIZE): EPOCHS passes, each in a new order."""
    steps = N_ENVS * ROLLOUT_STEPS
    whole = steps - steps % BATCH_SIZE  # XLA wants every batch to have one size
    return np.reshape([rng.permutation(steps)[:whole] for _ in range(EPOCHS)], (-1, BATCH_SIZE))


def train(agent: Agent, run: Run) -> None:
    """Alternate between playing a rollout and learning from it."""
    player = Player(run)
    while run.keep_going():
        played = player.play(agent, run)
        observations, actions, old, rewards, next_observations, terminated, ended = played
        values, next_values = agent.values(observations), agent.values(next_observations)
        columns = rewards, values, next_values, terminated, ended
        advantages, targets = advantages_and_targets(*(c.reshape(-1, N_ENVS) for c in columns))
        advantages = (advantages - advantages.mean()) / (advantages.std(dtype=float).item() + 1e-8)

        agent.scaler.update(observations)  # before learning, so that the networks adapt to it
        rollout = [agent.scaler(observations), actions, old, advantages.ravel(), targets.ravel()]
        signals = agent.learn(rollout, shuffled_batches(run.rng))
        if OBJECTIVE == "kl":
            signals["kl_weight"] = adapted_weight(float(agent.kl_weight), float(signals["kl"]))
            agent.kl_weight.assign(signals["kl_weight"])
        run.log(**signals)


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
# In TensorBoard, `kl` shows how far each rollout moved the policy. With `--objective kl`, watch
# `kl_weight` step up and down to hold it near its target.

# %%
LESSON = "ppo_continuous_cartpole"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


def lesson() -> None:
    """Train, then test the best policy on 100 episodes that it has never seen."""
    env = make_env()
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        train(agent, run)
    run.finish(evaluate(run.best_policy, range(1_000_000, 1_000_100)))


def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()

# %% [markdown]
# ## Try this
#
# 1. `--epochs 1`. Each step is now used once, as in A3C. Learning is slower, and on most seeds the
#    run ends well short of 500.
# 2. `--clip-range 1000`. This takes the brake off. Ten passes over each rollout now carry the
#    policy too far, and the curve rises and falls without settling.
# 3. `--objective kl --kl-target 0.0005`. A very short leash: a twentieth of the usual KL for each
#    rollout. The curve rises more slowly, and still gets to 500.
