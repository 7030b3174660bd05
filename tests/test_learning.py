"""Each lesson learns its own task or a quicker one.

The README's first lesson does so as a process, copied alone into an empty folder.
"""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
from support import (
    CORE,
    FILES,
    LESSONS,
    OFFLINE,
    PETS,
    PIXELS,
    action_kinds,
    load,
    saved_policy,
    with_threads,
    without_drawing,
)

from benchmarks.judge import mean_return
from benchmarks.races import PENDULUM_FLAGS
from tools.watch import player

# Training stops at the first goal, and the saved policy must then pass the second on fresh
# episodes. Random play scores about 22, -1,200 and 5. `benchmarks.goals` checks whole runs.
COMET = "lesson_envs:Comet-v0"
TASKS = {
    "discrete": ("CartPole-v1", 475, 400),
    "box": ("Pendulum-v1", -200, -300),
    "pixels": (COMET, 9.25, 8.5),  # no player that sees one frame can average over 5
}
SHORT = "--total-steps 25000 --eval-every 1000 --eval-episodes 20"
# Comet has 72 starts. A half-trained policy may be lost in a few, which 20 episodes can all miss.
ON_COMET = f"--env-id {COMET} --frame-skip 1 --frame-size 18 --gamma 0.5 --learning-rate 0.002"
ON_COMET += f" {SHORT} --eval-episodes 150 --eval-envs 150"
FLAGS = {
    "ppo_continuous_cartpole": f"--env-id CartPole-v1 {SHORT}",
    "trpo_pendulum": "--env-id CartPole-v1 --gamma 0.99 --eval-every 3000",
    "a2c_acrobot": "--env-id CartPole-v1 --actor-learning-rate 0.003 --eval-every 4000",
    "ensemble_ddpg_runner": "--env-id Pendulum-v1 --gamma 0.98 --hidden-units 48 --n-heads 2"
    f" --warmup-steps 1000 --updates-per-step 1 --tau 0.02 --critic-learning-rate 0.003 {SHORT}",
    "dqn_pong": f"{ON_COMET} --warmup-steps 500 --n-step 1",
    "a3c_pong": f"{ON_COMET} --hidden-units 32 --rollout-steps 10",
    OFFLINE: "--eval-every 4000",
    "pqn_cartpole": "",
    "rainbow_lander": f"--env-id CartPole-v1 --atoms 21 {SHORT} --eval-every 2000",
    "rnd_mountaincar": "--eval-every 10000",
    PETS: "--total-steps 800 --n-models 3 --horizon 15",
    "ppo_inventory": "--env-id CartPole-v1 --gamma 0.99 --eval-every 4000 --eval-episodes 20",
}


@pytest.mark.parametrize("name", LESSONS)
def test_it_learns(name):
    env_id, stop, floor = TASKS["pixels" if name in PIXELS else action_kinds(name)[0]]
    if name == "rnd_mountaincar":  # where random play, and this lesson without its bonus, get -200
        env_id, stop, floor = "MountainCar-v0", -170, -190
    flags = ["--run-dir=run", "--final-episodes=2"]
    flags += [] if name == PETS else [f"--stop-at-return={stop}"]  # it plays no evaluations
    flags += [] if name in CORE else FLAGS.get(name, f"{PENDULUM_FLAGS} {SHORT}").split()
    if name == "a3c_cartpole":
        script = shutil.copy(FILES[name], ".")
        subprocess.run([sys.executable, "-I", script, *flags], check=True, timeout=600)
        assert Path("run/learned.png").stat().st_size > 10_000
    else:
        without_drawing(with_threads(load(name))).main(flags)

    make_env = partial(gym.make, env_id)
    if name in PIXELS:
        make_env = load(name, ENV_ID=COMET, FRAME_SKIP=1, FRAME_SIZE=18).make_env
    if name == "ppo_inventory":  # its policy gives real numbers, which its wrapper converts
        make_env = load(name, ENV_ID=env_id).make_env
    act = player(load(name), saved_policy(), make_env())
    episodes = 8 if name == PETS else 100 if name in PIXELS else 30
    assert mean_return(make_env, act, range(500, 500 + episodes)) > floor
