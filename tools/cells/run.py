"""A run's progress: its log, its evaluations, its curve, and how it starts and stops."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from tools.cells.evaluation import _Episode
from tools.cells.flags import _in_kernel, _source
from tools.cells.opening import Stop, finite
from tools.cells.run_folder import _Evaluation, _Resuming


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
