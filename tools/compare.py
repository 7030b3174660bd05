"""Draw runs on one chart. Runs that differ only by seed become a mean with a confidence band."""

from __future__ import annotations

import argparse
import json
import math
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
from matplotlib.figure import Figure

from tools.runs import RunError, SavedRun, check_new_file, open_run, say

# These do not change what a run tried.
IGNORED = {"SEED", "RUN_DIR", "CHECKPOINT_SECONDS", "MOVING_AVERAGE_EPISODES"}
POINTS = 200

Curve = tuple[np.ndarray, np.ndarray]


def group_runs(runs: list[SavedRun]) -> dict[str, list[SavedRun]]:
    """Group runs by their settings, and name each group by what sets it apart."""

    def varies(name: str, among: list[SavedRun]) -> bool:
        values = [run.constants[name] for run in among if name in run.constants]
        return any(value != values[0] for value in values)

    groups: dict[str, list[SavedRun]] = {}
    for run in runs:
        same_lesson = [other for other in runs if other.lesson == run.lesson]
        words = [run.lesson] if len(same_lesson) < len(runs) else []
        for name, value in sorted(run.constants.items()):
            # Two lessons differ in most constants, so between lessons only the task is named.
            if name not in IGNORED and varies(name, runs if name[:4] == "ENV_" else same_lesson):
                words.append(f"{name}={show(value)}")
        groups.setdefault(", ".join(words) or run.lesson, []).append(run)
    return groups


def show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def curve(run: SavedRun, x: str, evaluations: bool, window: int) -> Curve:
    """Return a run's evaluations, or the moving average of its training episodes."""
    table = run.table("evaluations" if evaluations else "episodes")
    if not len(table[x]):
        raise RunError(f"{run.folder} has nothing to draw yet. Train it for longer.")
    if evaluations:
        return table[x], table["mean_return"]
    sums = np.concatenate([[0.0], np.cumsum(table["return"])])
    ends = np.arange(1, len(sums))
    starts = np.maximum(ends - window, 0)
    return table[x], (sums[ends] - sums[starts]) / (ends - starts)


def student_t(degrees: int) -> float:
    """Return the t that leaves 2.5% in each tail, by integrating Student's density."""
    t, width = np.linspace(0.0, 13.0, 130_001, retstep=True)
    scale = math.exp(math.lgamma((degrees + 1) / 2) - math.lgamma(degrees / 2))
    density = scale / math.sqrt(degrees * math.pi) * (1 + t**2 / degrees) ** (-(degrees + 1) / 2)
    area = np.cumsum((density[1:] + density[:-1]) / 2) * width
    return float(np.interp(0.475, area, t[1:]))


def mean_and_band(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return x, the mean and half of its 95% interval, over the stretch that all curves cover."""
    end = min(x[-1] for x, _ in curves)
    grid = np.linspace(min(end, max(x[0] for x, _ in curves)), end, POINTS)
    heights = np.array([np.interp(grid, x, y) for x, y in curves])
    count = len(curves)
    if count == 1:
        return grid, heights[0], np.zeros(POINTS)
    band = student_t(count - 1) * heights.std(axis=0, ddof=1) / math.sqrt(count)
    return grid, heights.mean(axis=0), band


def view(limits: tuple[float, float], heights: np.ndarray) -> tuple[float, float]:
    """Narrow the vertical axis to near the runs themselves, or a wide band would flatten them."""
    margin = np.ptp(heights) / 4 or math.inf
    return max(limits[0], heights.min() - margin), min(limits[1], heights.max() + margin)


def compare(options: argparse.Namespace) -> None:
    output = options.output or Path(time.strftime("compare_%Y%m%d-%H%M%S.png"))
    check_new_file(output)
    figure = Figure(figsize=(8, 5), layout="constrained")
    if output.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise RunError(f"Cannot tell the picture format of {output}. End it in .png or .svg.")
    folders = {folder.resolve(): folder for folder in options.run_dirs}  # each run counts once
    runs = [open_run(folder) for folder in folders.values()]

    axes, lines, labels, heights = figure.subplots(), [], [], []
    for name, group in group_runs(runs).items():
        curves = [curve(run, options.x, options.evaluations, options.window) for run in group]
        heights += [y for _, y in curves]
        x, mean, band = mean_and_band(curves)
        lines += axes.plot(x, mean, marker="o" if x[0] == x[-1] else "")
        axes.fill_between(
            x, mean - band, mean + band, color=lines[-1].get_color(), alpha=0.15, lw=0
        )
        labels.append(f"{name} ({len(group)} run{'s' * (len(group) > 1)})")
        spread = f" +/- {band[-1]:.1f}" if len(group) > 1 else ""
        say(f"{labels[-1]}: average {mean.mean():.1f}, at the end {mean[-1]:.1f}{spread}")

    axes.set_ylim(view(axes.get_ylim(), np.concatenate(heights)))
    kind = "evaluation" if options.evaluations else f"moving average of {options.window} episodes"
    steps = (
        "steps" if any(run.lesson.startswith("offline") for run in runs) else "environment steps"
    )
    axes.set_xlabel(steps if options.x == "step" else "seconds of training")
    axes.set_ylabel(f"return ({kind})")
    axes.set_title("Mean over seeds, with its 95% confidence band")
    wrapped = [textwrap.fill(label, 75) for label in labels]
    for text in figure.legend(lines, wrapped, loc="outside lower center", frameon=False).texts:
        text.set_parse_math(False)  # a $ in a constant is only a $
    try:
        figure.savefig(output, dpi=120)
    except OSError as error:
        raise RunError(f"Cannot write {output}: {error}") from None
    say(f"Wrote {output}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dirs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument("--output", type=Path, metavar="FILE", help="[compare_<time>.png]")
    parser.add_argument("--x", choices=["step", "seconds"], default="step", help="[step]")
    parser.add_argument("--evaluations", action="store_true", help="draw these, not training")
    parser.add_argument("--window", type=int, default=20, help="episodes to average over [20]")
    options = parser.parse_args(argv)
    if options.window < 1:
        parser.error("--window must be at least 1")
    try:
        compare(options)
    except RunError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
