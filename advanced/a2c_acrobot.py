# %% [markdown]
"""
# Lesson 10. A2C: everybody waits, and nothing is stale

An acrobot is two links hanging from a bar, with a motor at the knee and none at the top. The agent
must pump, like a child on a swing, until the foot rises a link's length above the bar. Each step
until then costs a point.

The method is lesson 3's A3C without its first A, "asynchronous". The pattern for using many
machines is **remote actors**: the learner broadcasts its weights, every worker plays a short
rollout in several environments, and one update follows. Unlike lesson 9's workers, these have
something to lose, since their episodes are still going on when the rollout ends. (Papers call them
actors. We say "worker", and keep "actor" for the network.)

Paper: Mnih et al., "Asynchronous methods for deep reinforcement learning" (2016). The synchronous
form is in Clemente et al., "Efficient parallel methods for deep reinforcement learning" (2017).

    python a2c_acrobot.py                                   # workers are local processes
    python a2c_acrobot.py --scheduler tcp://127.0.0.1:8786  # or a cluster: see docs/cluster.md

You should see the return climb from -500 to between -150 and -90 in about a minute, often with a
setback on the way, and the best evaluation pass -100. This lesson starts processes, so it runs only
as a script. You can still read it as a notebook.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.22,<2.23", "gymnasium[classic-control]>=1.4,<1.5", "numpy>=2.4,<3",
#     "matplotlib>=3.11,<4", "tqdm>=4.70,<5", "tensorboard>=2.22,<2.23",
#     "distributed>=2026.11,<2027", "cloudpickle",
# ]
# ///
from __future__ import annotations

import functools
import importlib.util
import logging
import multiprocessing
import operator
import os
import pickle
import tempfile
import threading
from concurrent import futures
from typing import Any

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # hide TensorFlow's start-up messages
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # or some CPUs print a notice all the same
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # small networks are fastest on one thread
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # NumPy too: the other cores are for the workers

import gymnasium as gym
import numpy as np

if multiprocessing.current_process().name == "MainProcess":  # workers need only NumPy
    import keras
    import tensorflow as tf

# %% [markdown]
# ## Constants

# %%
ENV_ID: str = "Acrobot-v1"  # any Gymnasium id with discrete actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed and the same workers give the same run
TOTAL_STEPS: int = 100_000  # train for at least this many environment steps

GAMMA: float = 0.99  # the discount; raise it to look further ahead, at the price of more noise
GAE_LAMBDA: float = 0.95  # 0 trusts the critic after one step; 1 gives plain n-step targets
HIDDEN_UNITS: int = 64  # the width of the networks; wider can learn more, and runs slower
ACTOR_LEARNING_RATE: float = 0.001  # the policy's step size; too high, and it falls apart
CRITIC_LEARNING_RATE: float = 0.003  # the critic's step size; too high, and values never settle
ENTROPY_BETA: float = 0.01  # the bonus for staying undecided; more explores for longer
N_ENVS: int = 8  # environments on each worker; more gives a more varied batch
ROLLOUT_STEPS: int = 16  # steps of each environment in one rollout; more means fewer messages

N_WORKERS: int = 2  # local worker processes; more gives larger batches, and so fewer updates
SCHEDULER: str = ""  # a Dask scheduler's address; all its workers then play, and no local ones
PATIENCE_SECONDS: float = 60.0  # how long to wait with no scheduler or no workers before stopping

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
    require_between(0, 1, "GAE_LAMBDA")
    require_between(1e-9, 1, "ACTOR_LEARNING_RATE", "CRITIC_LEARNING_RATE")
    require_between(0, 1_000, "ENTROPY_BETA")
    require_between(1, 10_000, "HIDDEN_UNITS", "N_ENVS", "ROLLOUT_STEPS")
    require_between(1, 256, "N_WORKERS")
    require_between(1, 10**6, "PATIENCE_SECONDS")
    has_dask = importlib.util.find_spec("distributed")
    require(has_dask or not SCHEDULER, "A cluster needs Dask: pip install distributed")
    require(not IN_NOTEBOOK, f"This lesson starts processes. Run it as: python {LESSON}.py")


# %% [markdown]
# ## The environment
#
# The agent sees the cosine and sine of both joints' angles and their rates of turn, and twists the
# knee one way, the other way, or not at all. The time limit is 500 steps. Random play seldom
# finishes within it, so at first nearly every episode scores −500.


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
# ## The networks
#
# As in lesson 9, workers play the actor network in NumPy, and the critic never leaves the learner.
#
# The networks use tanh, as in lesson 5. The joints can spin at up to 28 radians a second, and tanh
# tames such inputs where ReLU passes them on. With ReLU, some seeds never learn to swing at all.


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


def check_numpy_forward(network: keras.Model) -> None:
    """Stop, if the workers would play another policy than the one that we train."""
    noise = np.random.default_rng(0).standard_normal
    weights = [noise(w.shape, np.float32) / w.shape[0] ** 0.5 for w in network.trainable_variables]
    sizes = np.geomspace(0.1, 30, 16, dtype=np.float32)  # small inputs and large ones
    x = sizes[:, None] * noise((16, network.input_shape[1]), np.float32)
    expected = network.stateless_call(weights, network.non_trainable_variables, x)[0]
    with contextlib.suppress(ValueError, IndexError):  # they are not matrices and biases in turn
        if np.allclose(numpy_forward(weights, x), expected, 0.005, 0.005):
            return
    raise Stop("The workers play with numpy_forward. Edit it to match the network.")


# %% [markdown]
# ## The update rule
#
# The advantages are lesson 5's, for rollouts in which episodes may end, and are standardised in the
# same way. The losses are lesson 3's:
#
#     actor loss = −mean(log π(a | s) · A) − β · mean(H)          critic loss = mean((V(s) − y)²)
#
# There is no ratio and no clipping. Each batch gets one step, taken by the very weights that played
# it, so this is the plain policy gradient.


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


def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


class Agent:
    """The learner: an actor network, a critic, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        self.actor = self.policy = build_network(inputs, gym.spaces.flatdim(env.action_space))
        check_numpy_forward(self.actor)
        self.actor.layers[-1].set_weights([0.01 * w for w in self.actor.layers[-1].get_weights()])
        self.critic = build_network(inputs, 1)
        self.actor_optimizer = keras.optimizers.Adam(ACTOR_LEARNING_RATE)
        self.actor_optimizer.build(self.actor.trainable_variables)
        self.critic_optimizer = keras.optimizers.Adam(CRITIC_LEARNING_RATE)
        self.critic_optimizer.build(self.critic.trainable_variables)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "actor": self.actor,
            "critic": self.critic,
            "actor_optimizer": self.actor_optimizer,
            "critic_optimizer": self.critic_optimizer,
        }
        states = tf.TensorSpec((None, inputs))  # the batch grows and shrinks with the crew
        indices, numbers = tf.TensorSpec((None,), tf.int32), tf.TensorSpec((None,))
        self.values = tf.function(lambda s: self.critic(s)[:, 0], [states])
        self.learn = tf.function(self.update, [states, indices, numbers, numbers])

    def update(
        self, observations: tf.Tensor, actions: tf.Tensor, advantages: tf.Tensor, targets: tf.Tensor
    ) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """Take one step with each network. Return the actor's new weights, and the signals."""
        with tf.GradientTape() as tape:
            logits = self.actor(observations)
            entropy = mean_entropy(logits)
            actor_loss = policy_loss(logits, actions, advantages) - ENTROPY_BETA * entropy
        descend(self.actor_optimizer, self.actor, tape, actor_loss)
        with tf.GradientTape() as tape:
            critic_loss = value_loss(self.critic(observations)[:, 0], targets)
        descend(self.critic_optimizer, self.critic, tape, critic_loss)
        signals = {"policy_loss": actor_loss, "value_loss": critic_loss, "entropy": entropy}
        return [tf.identity(w) for w in self.actor.trainable_variables], signals


# %% [markdown]
# ## A worker
#
# A rollout is 16 steps and an episode up to 500, so the environments must outlast the job. Sending
# them to and fro would be slow, and many simulators cannot be copied at all. So each `Player` stays
# on one worker, with its environments, and only weights and steps travel.
#
# If that worker dies, its unfinished episodes die with it. They never reach the curve, though their
# earlier steps have been learned from. A replacement starts new episodes, from a new seed.


# %%
class Player:
    """What lives on a worker: N_ENVS environments, and where each one's episode has got to."""

    envs: Any = None

    def begin(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.envs = [make_env() for _ in range(N_ENVS)]
        seeds = self.rng.integers(2**31, 2**32, N_ENVS).tolist()  # evaluation has the small ones
        starts = [env.reset(seed=s)[0] for env, s in zip(self.envs, seeds, strict=True)]
        self.observations = np.stack(starts)
        self.returns, self.lengths = [0.0] * N_ENVS, [0] * N_ENVS

    def play(self, weights: list[np.ndarray], seed: int) -> tuple[list[np.ndarray], list[Any]]:
        """Return a rollout, and the return and length of each episode that ended in it.

        The rollout is s, a, r, s′, terminated and ended, each (ROLLOUT_STEPS, N_ENVS, ...).
        """
        if not self.envs:
            self.begin(seed)
        steps, episodes = [], []
        for _ in range(ROLLOUT_STEPS):
            observations = self.observations.copy()
            logits = numpy_forward(weights, observations)
            actions = (logits + self.rng.gumbel(size=logits.shape)).argmax(axis=1)  # as in lesson 3
            for i, env in enumerate(self.envs):
                next_observation, reward, terminated, truncated, _ = env.step(actions[i])
                ended = terminated or truncated
                step = observations[i], actions[i], reward, next_observation, terminated, ended
                steps.append(step)
                self.observations[i] = env.reset()[0] if ended else next_observation
                self.returns[i] += float(reward)
                self.lengths[i] += 1
                if ended:
                    episodes.append((self.returns[i], self.lengths[i]))
                    self.returns[i], self.lengths[i] = 0.0, 0
        columns = [np.array(column, np.float32) for column in zip(*steps, strict=True)]
        return [c.reshape(ROLLOUT_STEPS, N_ENVS, *c.shape[1:]) for c in columns], episodes


# %% [markdown]
# ## Workers here, or anywhere
#
# The same cell as in lesson 9, so skip it. Now it matters that each worker has an executor to
# itself. A shared pool would hand a job to whoever was free, and not to the holder of its episodes.


# %%
def become_worker(settings: dict[str, Any], lifeline: Any) -> None:
    """Prepare a new local process."""
    globals().update(settings, player=Player())

    def die_with_parent() -> None:
        with contextlib.suppress(OSError):
            lifeline.poll(None)  # returns when the other end closes, even through `kill -9`
        os._exit(0)

    threading.Thread(target=die_with_parent, daemon=True).start()


def play_here(*job: Any) -> Any:
    return globals()["player"].play(*job)


class LocalWorkers:
    """N_WORKERS processes on this machine. One that dies is replaced."""

    def __init__(self, cleanup: contextlib.ExitStack[Any]) -> None:
        self.spawn = multiprocessing.get_context("spawn")  # a forked TensorFlow would hang
        self.lifeline, our_end = self.spawn.Pipe(duplex=False)
        self.executors = cleanup.enter_context(contextlib.ExitStack())
        cleanup.callback(our_end.close)

    def names(self) -> list[str]:
        return [f"{i:03}" for i in range(N_WORKERS)]

    def hire(self, name: str) -> Callable[..., futures.Future[Any]]:
        setup = constants(), self.lifeline
        executor = futures.ProcessPoolExecutor(1, self.spawn, become_worker, setup)
        ours = signal.signal(signal.SIGINT, signal.SIG_IGN)  # so that it is born deaf to Ctrl-C
        self.executors.enter_context(executor).submit(int)  # any job starts the process
        signal.signal(signal.SIGINT, ours)
        return lambda *job: executor.submit(play_here, *job)


def own_modules() -> dict[str, bytes]:
    """Return the source of each module or package that came from the current folder."""
    here, files = Path.cwd(), []
    for name, module in list(sys.modules.items()):
        origin = Path(vars(module).get("__file__") or "") if module else None
        if origin == here / f"{name}.py":
            files.append(here / f"{name}.py")
        elif origin == here / name / "__init__.py":
            files += (here / name).rglob("*.py")
    return {file.relative_to(here).as_posix(): file.read_bytes() for file in files}


def settle_in(modules: dict[str, bytes], player: Player) -> Player:
    """Run on a Dask worker: put the reader's modules in place of any from an earlier run."""
    from distributed import get_worker

    folder = Path(tempfile.mkdtemp(dir=get_worker().local_directory))
    for path, source in modules.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(source)
    sys.path.insert(0, str(folder))
    tops = {path.split("/")[0].removesuffix(".py") for path in modules}
    for name in [name for name in sys.modules if name.split(".")[0] in tops]:
        del sys.modules[name]
    return player


class DaskWorkers:
    """Whichever workers a Dask scheduler has. Dask drops our players when we hang up or die."""

    def __init__(self, cleanup: contextlib.ExitStack[Any]) -> None:
        import cloudpickle
        from distributed import Client

        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # we report its errors
        cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the code, not just its name
        self.parcel = cloudpickle.dumps(functools.partial(settle_in, own_modules(), Player()))
        self.client = Client(SCHEDULER, timeout=PATIENCE_SECONDS, set_as_default=False)
        cleanup.enter_context(contextlib.suppress(TimeoutError))  # it may be past hearing us go
        cleanup.callback(self.client.close, timeout=5)

    def names(self) -> list[str]:
        scheduler = self.client.scheduler
        return sorted(self.client.sync(scheduler.ncores, callback_timeout=PATIENCE_SECONDS))

    def hire(self, name: str) -> Callable[..., futures.Future[Any]]:
        there: dict[str, Any] = {"workers": [name], "pure": False}  # equal calls are not one job
        unpacked = self.client.submit(pickle.loads, self.parcel, **there)
        player = self.client.submit(operator.call, unpacked, **there)  # stays on that worker
        executor = self.client.get_executor(**there)
        return lambda *job: executor.submit(operator.methodcaller("play", *job), player)


class Crew:
    """The workers, wherever they are, and the jobs that they are on."""

    def __init__(self, run: Run, cleanup: contextlib.ExitStack[Any]) -> None:
        self.run, self.cleanup = run, cleanup
        self.source: LocalWorkers | DaskWorkers | None = None
        self.workers: dict[str, Callable[..., futures.Future[Any]]] = {}
        self.jobs: dict[str, futures.Future[Any]] = {}
        self.next_roll_call, self.losses = 0.0, 0
        cleanup.enter_context(contextlib.suppress(InterruptedError))

    def give_up(self, why: str) -> None:
        self.run.save()
        again = f"To go on, add --run-dir {shlex.quote(str(self.run.folder))}"
        raise Stop(f"{why}\nSaved at step {self.run.step}. {again}", 1)

    def roll_call(self) -> None:
        """Twice a second, hire the workers that are new and forget those that have gone."""
        if self.run.interrupted:
            raise InterruptedError  # out of any wait, to the end of `train`
        if time.monotonic() < self.next_roll_call:
            return
        try:
            self.source = self.source or (DaskWorkers if SCHEDULER else LocalWorkers)(self.cleanup)
            names = self.source.names()
            self.workers = {
                name: self.workers.get(name) or self.source.hire(name) for name in names
            }
        except Exception as error:  # Dask has many ways to say this
            advice = (
                f"Cannot reach the scheduler at {SCHEDULER}. Check the address and certificates."
            )
            connecting = SCHEDULER and not isinstance(error, pickle.PicklingError)
            self.give_up(f"{advice if connecting else 'Cannot start the workers.'}\n{error!r}")
        for name in set(self.jobs) - set(names):
            self.lose(name)
        self.next_roll_call = time.monotonic() + 0.5

    def lose(self, name: str) -> None:
        self.workers.pop(name, None)
        self.jobs.pop(name).cancel()
        self.next_roll_call, self.losses = 0.0, self.losses + 1

    def idle(self) -> list[str]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        self.roll_call()
        while not self.workers:
            if time.monotonic() > deadline:
                cure = f"dask worker {SCHEDULER} --nworkers auto"
                self.give_up(f"No workers for {PATIENCE_SECONDS:g} s. Start some with: {cure}")
            time.sleep(0.1)
            self.roll_call()
        if self.losses > 3 * len(self.workers) + 3:  # in a row, with no result between
            self.give_up("The workers keep dying. Does the environment crash, or fill the memory?")
        return [name for name in self.workers if name not in self.jobs]

    def submit(self, name: str, *job: Any) -> None:
        try:
            self.jobs[name] = self.workers[name](*job)
        except Exception:  # it died while idle, or the scheduler did: the roll call will tell
            self.jobs[name] = futures.Future()
            self.lose(name)

    def results(self, wait_for: str) -> list[Any]:
        """`wait_for` is futures.FIRST_COMPLETED or futures.ALL_COMPLETED."""
        results: dict[str, Any] = {}
        while self.jobs and not (results and wait_for == futures.FIRST_COMPLETED):
            futures.wait(self.jobs.values(), 0.5, futures.FIRST_COMPLETED)
            for name, job in [(name, job) for name, job in self.jobs.items() if job.done()]:
                if job.cancelled() or isinstance(job.exception(), futures.BrokenExecutor):
                    self.lose(name)
                else:
                    results[name] = self.jobs.pop(name).result()  # raises the environment's error
                    self.losses = 0
            self.roll_call()
        return [results[name] for name in sorted(results)]


# %% [markdown]
# ## Evaluation
#
# As in lesson 1, on the learner's own machine.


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
# Broadcast, wait for all, update. Set that against A3C:
#
# |                        | A3C                             | A2C                            |
# |------------------------|---------------------------------|--------------------------------|
# | A worker sends         | gradients                       | steps                          |
# | A worker needs         | both networks, and TensorFlow   | the actor network, and NumPy   |
# | More workers give      | more updates, and staler ones   | larger batches, never stale    |
# | A slow worker          | holds up nobody                 | holds up everybody             |
# | The same seed repeats  | no                              | yes                            |
#
# What A3C needed from its workers was variety, and A2C has just as much. It does pay for a round
# trip of messages at every update, so a rollout should take much longer to play than to send. And
# since `TOTAL_STEPS` counts all workers' steps, twice the workers make half the updates. On a large
# cluster, raise `TOTAL_STEPS` or lower `N_ENVS`.


# %%
def train(agent: Agent, run: Run) -> None:
    """Alternate between one rollout from every worker and one update."""
    weights = [w.numpy() for w in agent.actor.trainable_variables]
    with contextlib.ExitStack() as cleanup:
        crew = Crew(run, cleanup)
        while run.keep_going():
            for name in crew.idle():
                crew.submit(name, weights, run.new_seed())
            if not (results := crew.results(futures.ALL_COMPLETED)):
                continue  # every one of them was lost
            for _, episodes in results:
                run.step += ROLLOUT_STEPS * N_ENVS
                for total, length in episodes:
                    run.record_episode(total, length)

            rollouts = zip(*(rollout for rollout, _ in results), strict=True)
            columns = [np.concatenate(column, axis=1) for column in rollouts]  # side by side
            observations, actions, rewards, next_observations, terminated, ended = columns
            states = np.stack([observations, next_observations]).reshape(2 * rewards.size, -1)
            values, next_values = agent.values(states).numpy().reshape(2, *rewards.shape)
            advantages, y = advantages_and_targets(rewards, values, next_values, terminated, ended)
            spread = advantages.std(dtype=float).item() + 1e-8
            advantages = (advantages - advantages.mean()) / spread

            batch = actions.astype(np.int32).ravel(), advantages.ravel(), y.ravel()
            new_weights, signals = agent.learn(states[: rewards.size], *batch)
            weights = [w.numpy() for w in new_weights]
            run.log(workers=len(results), **signals)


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
# The curve begins late, because the first episodes run to the time limit side by side. In
# TensorBoard, `workers` counts the workers behind each update.

# %%
LESSON = "a2c_acrobot"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}
MAY_CHANGE_ON_RESUME |= {"N_WORKERS", "SCHEDULER", "PATIENCE_SECONDS"}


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
# CartPole shows these sooner. Start with:
#
#     python a2c_acrobot.py --env-id CartPole-v1 --total-steps 40000
#
# 1. `--n-workers 1`. Half the batch, so twice the updates for the same steps. The curve rises
#    sooner. More workers save time, not steps.
# 2. `--rollout-steps 128`. An eighth of the messages, and an eighth of the updates: about twenty in
#    all. The run ends before much is learned. PPO gets away with long rollouts only because it
#    reuses them.
# 3. `--entropy-beta 1`. The bonus for staying undecided now rivals the standardised advantages, and
#    play stays close to random.
