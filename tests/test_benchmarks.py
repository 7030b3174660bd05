"""The benchmarks' own rules. They run no race, and need no peer."""

import math
import shlex
import sys
from pathlib import Path

import pytest
from scipy import stats
from support import load

from benchmarks.goals import CASES
from benchmarks.races import RACES
from benchmarks.recipes import RECIPES
from benchmarks.speed import OURS, Result, median_clock, table_rows
from benchmarks.trials import Trial, execute_all
from benchmarks.try_this import difference, folder_name


def constants(name, flags):
    lesson = load(name)
    lesson.launch(lambda: None, shlex.split(flags))
    return lesson.constants()


@pytest.mark.parametrize("case", [*CASES.values(), *RACES.values(), *RECIPES.values()])
def test_flags_are_real(case):
    assert constants(case.lesson, case.flags)["TOTAL_STEPS"] > 0


@pytest.mark.parametrize("race", [race for race in RACES.values() if race.same_work])
def test_same_work_mirrors_the_lesson(race):
    ours, theirs = constants(race.lesson, race.flags), race.settings
    assert theirs["policy_kwargs"]["net_arch"] == [ours["HIDDEN_UNITS"]] * 2
    assert theirs.get("n_envs", 1) == ours.get("N_ENVS", 1)
    assert theirs["train_freq"] * theirs.get("n_envs", 1) == ours["STEPS_PER_BURST"]
    assert theirs["gradient_steps"] == ours["UPDATES_PER_BURST"]
    assert theirs["batch_size"] == ours["BATCH_SIZE"]
    assert theirs["learning_starts"] + 1 == ours["WARMUP_STEPS"]


@pytest.mark.parametrize("race", [race for race in RACES.values() if race.mirror])
def test_a_peer_on_our_settings_gets_ours(race):
    ours = constants(race.lesson, race.flags)
    if "LEARNING_RATE_DECAY_STEPS" in ours:
        names = "LEARNING_RATE", "FINAL_LEARNING_RATE", "LEARNING_RATE_DECAY_STEPS"
        ours["LEARNING_RATE"] = [ours[name] for name in names]
    words = {
        "exploration_final_eps": ["FINAL_EPSILON"],
        "n_envs": ["N_ENVS", "N_WORKERS"],
        "n_steps": ["ROLLOUT_STEPS", "UPDATE_GLOBAL_ITER"],
        "learning_rate": ["LEARNING_RATE", "ACTOR_LEARNING_RATE"],
        "gradient_steps": ["UPDATES_PER_BURST"],
        "n_epochs": ["EPOCHS"],
        "ent_coef": ["ENTROPY_BETA"],
    }
    pairs = [
        (value, ours[name])
        for word, value in race.mirror.items()
        for name in words.get(word, [word.upper()])
        if name in ours
    ]
    assert len(pairs) >= 5
    assert all(theirs == mine for theirs, mine in pairs), pairs


def test_a_failure_never_counts_in_our_favour():
    results = [Result(clock, 9, 0, 0, 0, score) for clock, score in [(1, 0), (2, 0), (3, 500)]]
    assert median_clock(RACES["dqn"], OURS, results) == math.inf
    assert median_clock(RACES["dqn"], OURS, results, "process") == math.inf
    assert median_clock(RACES["dqn"], "SBX", results) == 2


def test_the_same_work_has_an_interval_over_paired_seeds():
    clocks = {OURS: [1, 2, 4], "SBX": [1, 4, 16]}
    results = {who: [Result(c, 9, 0, 0, 0, 0) for c in clocks[who]] for who in clocks}
    _, peer = table_rows("dqn-same-work", results)
    # The ratios 1, 2 and 4 give 2 to the power of 1 ± 4.303 / √3.
    assert peer["Training ratio"] == "2.00x; paired 2.00x (0.36-11.19)"


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
def test_a_trial_is_pinned_measured_and_not_repeated(tmp_path):
    import os

    core, log, script = min(os.sched_getaffinity(0)), tmp_path / "log", tmp_path / "job.py"
    script.write_text("import os, sys; print(os.sched_getaffinity(0), file=open(sys.argv[1], 'a'))")
    trial = Trial(tmp_path / "trial", script, [str(log)], ())
    execute_all([trial, trial], [str(core)])
    assert Path(log).read_text() == f"{{{core}}}\n"
    assert trial.measured()["seconds"] > 0 < trial.measured()["peak_mb"]
    for edit, runs in ("  # a comment", 1), ("\nchanged = True", 2):
        script.write_text(script.read_text() + edit)
        execute_all([trial], [str(core)])
        assert len(Path(log).read_text().splitlines()) == runs


def test_a_difference_has_welchs_interval():
    changed, usual = [3.0, 9, 4, 12], [1.0, 2, 4]
    low, high = stats.ttest_ind(changed, usual, equal_var=False).confidence_interval()
    assert difference(changed, usual) == pytest.approx(((low + high) / 2, (high - low) / 2))
    assert difference([5, 5], [2, 2]) == (3, 0)


def test_each_experiment_has_a_folder_of_its_own_however_long_its_flags():
    long = " --seed 1" * 100
    cases = [("--alpha 20", 1), ("--alpha -20", 1), ("--alpha 20", 2), ("a" + long, 1), (long, 1)]
    names = {folder_name(*case) for case in cases}
    assert len(names) == len(cases) and max(map(len, names)) < 100
