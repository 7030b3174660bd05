"""Play a run's best policy and print its mean return."""

from __future__ import annotations

import argparse
import importlib
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import gymnasium as gym
import numpy as np
from PIL import Image

from tools.lessons import lesson_files
from tools.runs import RunError, SavedRun, check_new_file, open_run, say

FIRST_SEED = 2_000_000  # neither training, evaluation nor a lesson's last test starts here
GIF_WIDTH = 400
GIF_FRAME_RATE = 25


def load_lesson(run: SavedRun) -> Any:
    """Import the lesson that made a run, and give it the run's constants."""
    files = lesson_files()
    if run.lesson not in files:
        raise RunError(f"{run.folder} is from {run.lesson!r}, not one of: {', '.join(files)}.")
    sys.path += [str(files[run.lesson].parent), os.getcwd()]
    lesson = importlib.import_module(run.lesson)
    vars(lesson).update({k: v for k, v in run.constants.items() if k in lesson.constants()})
    return lesson


def load_policy(run: SavedRun) -> Any:
    import keras  # only now, since the lesson has to quieten TensorFlow first

    path = run.folder / "policy.keras"
    try:
        return keras.models.load_model(path)
    except Exception as error:
        raise RunError(
            f"{path} is missing or damaged. Resume the run to write it again."
        ) from error


def greedy(policy: Any, env: gym.Env[Any, Any]) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from a batch of observations to actions, for one batch of episodes."""
    recurrent, memory = len(policy.inputs) == 2, None
    if tuple(policy.inputs[0].shape[1:]) != env.observation_space.shape:
        raise RunError("The environment's observations have changed since this run. Train again.")

    def act(observations: np.ndarray) -> np.ndarray:
        nonlocal memory
        if recurrent:
            blank = np.zeros((len(observations), policy.inputs[1].shape[1]), np.float32)
            inputs = [observations, blank if memory is None else memory]
            outputs, memory = policy.predict_on_batch(inputs)
        else:
            outputs = policy.predict_on_batch(observations)
        discrete = isinstance(env.action_space, gym.spaces.Discrete)
        return np.asarray(outputs.argmax(axis=1) if discrete else outputs)

    return act


def play(env: gym.Env[Any, Any], policy: Any, seed: int) -> Iterator[float]:
    """Play one greedy episode, yielding each reward."""
    observation, over, act = env.reset(seed=seed)[0], False, greedy(policy, env)
    while not over:
        observation, reward, terminated, truncated, _ = env.step(act(observation[None])[0])
        over = terminated or truncated
        yield float(reward)


def make_drawing_env(lesson: Any, mode: str) -> gym.Env[Any, Any]:
    modes = lesson.make_env().metadata.get("render_modes", [])
    if mode not in modes and "rgb_array" in modes:  # it has pictures, but no window of its own
        return gym.wrappers.HumanRendering(lesson.make_env(render_mode="rgb_array"))
    if mode not in modes:
        raise RunError(f"{lesson.ENV_ID} cannot draw itself: it has no render mode {mode!r}.")
    env: gym.Env[Any, Any] = lesson.make_env(render_mode=mode)
    return env


def record(env: gym.Env[Any, Any], policy: Any, seed: int, path: Path) -> None:
    """Write one episode as a GIF that plays at the environment's own speed."""
    rate = env.metadata.get("render_fps", GIF_FRAME_RATE)
    every = max(1, round(rate / GIF_FRAME_RATE))  # viewers slow down GIFs with short frames
    frames = []
    for step, _ in enumerate(play(env, policy, seed)):
        if step % every == 0:
            frames.append(Image.fromarray(np.asarray(env.render())))
            frames[-1].thumbnail((GIF_WIDTH, GIF_WIDTH))
    env.close()
    duration = 1000 * every / rate
    frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)


def watch(options: argparse.Namespace) -> None:
    run = open_run(options.run_dir)
    if "GAME" in run.constants:
        command = f"{run.lesson}.py --role play --run-dir {shlex.quote(str(run.folder))}"
        raise RunError(f"A board game needs an opponent. Be one, with: {command}")
    if options.gif:
        check_new_file(options.gif)
    screen = any(map(os.environ.get, ["DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"]))
    if options.render and sys.platform == "linux" and not screen:
        raise RunError("There is no screen for --render. Use --gif FILE instead.")
    if not options.render:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or pygame complains without a screen
    lesson, policy = load_lesson(run), load_policy(run)
    episodes = options.episodes or (3 if options.render else 20)
    try:
        if options.gif:
            record(make_drawing_env(lesson, "rgb_array"), policy, options.seed, options.gif)
            say(f"Wrote {options.gif}")
        env = make_drawing_env(lesson, "human") if options.render else lesson.make_env()
    except lesson.Stop as stop:
        raise RunError(stop.args[0]) from None
    returns = [sum(play(env, policy, options.seed + i)) for i in range(episodes)]
    env.close()
    print(f"Mean return {np.mean(returns):.2f} (std {np.std(returns):.2f}) in {episodes} episodes")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "run_dir", type=Path, metavar="RUN_DIR", help="a folder that a lesson wrote"
    )
    parser.add_argument("--episodes", type=int, help="how many to play [20, or 3 with --render]")
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="the first episode's seed")
    parser.add_argument("--render", action="store_true", help="show the game in a window")
    parser.add_argument("--gif", type=Path, metavar="FILE", help="record the first episode")
    options = parser.parse_args(argv)
    if options.seed < 0 or (options.episodes is not None and options.episodes < 1):
        parser.error("--episodes must be at least 1, and --seed at least 0")
    try:
        watch(options)
    except RunError as error:
        parser.exit(2, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130)


if __name__ == "__main__":
    main()
