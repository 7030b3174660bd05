"""AlphaZero: the search, the update, the game files, and the roles as real processes."""

import json
import math
import os
import signal
import sys
import threading
import time
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from pytest import approx
from support import (
    BOARD_GAME,
    TESTS,
    all_gone,
    failure,
    finish,
    load,
    ready,
    saved_policy,
    spawned_by,
    start,
    table,
    train,
    wait_until,
    without_drawing,
)

from benchmarks.board_games import blunders, lost_lines
from benchmarks.solved_positions import Solved
from tools import watch

SMALL = {"FILTERS": 8, "SIMULATIONS": 4, "N_GAMES": 8, "ARENA_GAMES": 4, "PLAY_SIMULATIONS": 4}
SMALL |= {"OPPONENT_ROLLOUTS": 2, "FINAL_GAMES": 2, "GAME": "tic_tac_toe"}
X_WINS, DRAW = [0, 3, 1, 4, 2], [0, 1, 2, 4, 3, 5, 7, 6, 8]


def after(lesson, moves):
    position = lesson.load_game().new_initial_state()
    for move in moves:
        position.apply_action(move)
    return position


def clueless(nodes):
    for node in nodes:
        node.priors = [1 / len(node.moves)] * len(node.moves)
    return [0.0] * len(nodes)


def record(moves, **changes):
    searches = [{"visits": [1] * (9 - i), "q": 0} for i in range(len(moves))]
    return {"format": 1, "game": "tic_tac_toe", "moves": moves, "searches": searches} | changes


def test_the_puct_score():
    lesson = load(BOARD_GAME, C_PUCT=2)
    node = lesson.Node(after(lesson, []))
    node.priors, node.visits = [0.5, 0.25], [3, 0]
    # The bonuses are 2 * 0.5 * 2 / 4 = 0.5 and 2 * 0.25 * 2 / 1 = 1.
    for q, best in (0.51, 0), (0.49, 1):
        node.means = [q, 0]
        assert node.most_promising() == best


def test_a_value_changes_sign_for_the_other_player_only():
    lesson = load(BOARD_GAME)
    nodes = [lesson.Node(after(lesson, moves)) for moves in ([], [0], [0, 0])]
    lesson.back_up([(node, 0) for node in nodes], 0.8, player=1)
    lesson.back_up([(node, 0) for node in nodes], 0.2, player=0)
    assert [node.means[0] for node in nodes] == approx([-0.3, 0.3, -0.3])


def test_search_alone_wins_and_blocks_for_either_player():
    lesson = load(BOARD_GAME)
    cases = [[3, 0, 3, 0, 3, 1], [0, 5, 1, 5, 0, 5, 6], [2, 0, 2, 0, 2], [0, 6, 1, 6, 0, 6]]
    roots = lesson.search(clueless, [after(lesson, moves) for moves in cases], 300)
    assert [root.choice()[0] for root in roots] == [3, 5, 2, 6]
    assert [root.proof for root in roots] == [1, 1, None, None]


def test_proofs_agree_with_looking_at_everything():
    lesson, rng = load(BOARD_GAME, GAME="tic_tac_toe", RANDOM_MOVES=7), np.random.default_rng(0)

    def truth(position, player):
        if position.is_terminal():
            return position.returns()[player]
        best = max if position.current_player() == player else min
        return best(truth(position.child(move), player) for move in position.legal_actions())

    openings = [lesson.random_opening(lesson.load_game(), rng) for _ in range(80)]
    roots = lesson.search(clueless, [p for p in openings if p.move_number() > 3], 1_000)
    assert {root.proof for root in roots} >= {-1, 0, 1}
    for root in roots:
        value = truth(root.position, root.player)
        assert root.proof in (value, None)
        assert truth(root.position.child(root.choice()[0]), root.player) == value


def test_a_proven_loss_is_struck_out_and_not_held_against_the_position():
    lesson = load(BOARD_GAME)
    (root,) = lesson.search(clueless, [after(lesson, [2, 0, 2, 0, 2])], 20)
    assert (root.visits, root.counts()) == ([1, 1, 14, 1, 1, 1, 1], [0, 0, 14, 0, 0, 0, 0])
    (earlier,) = lesson.search(clueless, [after(lesson, [2, 0, 2, 0])], 50)
    assert (earlier.children[2].proven[0], earlier.means[2]) == (-1, 0)


def test_noise_goes_to_the_root_alone_and_temperature_sharpens():
    lesson, rng = load(BOARD_GAME, TEMPERATURE=0.5, TEMPERATURE_MOVES=1), np.random.default_rng(0)
    (root,) = lesson.search(clueless, [after(lesson, [])], 20, rng)
    assert (sum(root.priors), min(root.priors) > 0.75 / 7, len(set(root.priors))) == (
        approx(1),
        1,
        7,
    )
    assert {p for child in root.children.values() for p in child.priors} == {1 / 7}
    root.visits = [1, 0, 0, 2, 0, 0, 0]
    assert np.mean([lesson.pick_move(root, rng) == 3 for _ in range(2_000)]) == approx(
        0.8, abs=0.03
    )
    root.position = after(lesson, [0])
    assert {lesson.pick_move(root, rng) for _ in range(50)} == {3}


def test_the_improved_policy_tilts_the_hunch_by_q():
    lesson = load(BOARD_GAME, Q_WEIGHT=math.log(3))
    root = lesson.Node(after(lesson, []))
    root.priors, root.visits, root.means = [0.25, 0.25, 0.5], [9, 1, 0], [1, -1, 0.9]
    assert lesson.improved_policy(root) == approx(np.divide([9, 1, 6], 16))  # the last Q is 0
    assert lesson.ranking(root, 0.0) == [0, 1, 2]
    root.proven = {0: -1}
    assert lesson.improved_policy(root) == approx(np.divide([0, 1, 6], 7))
    assert lesson.ranking(root, np.array([99, 0, 0])) == [1, 2, 0]


def test_the_knockout_halves_its_candidates_and_finds_what_the_hunch_missed():
    lesson, rng = load(BOARD_GAME, TEMPERATURE=0), np.random.default_rng(0)

    def judge(nodes):  # it prefers columns on the left, but an opening in column 3 is worth 0.5
        for node in nodes:
            node.priors = [(7 - move) / 28 for move in node.moves]
        return [0.5 * (-1) ** n.player * (n.position.history()[:1] == [3]) for n in nodes]

    ((root, move),) = lesson.gumbel_search(judge, [after(lesson, [])], 16, rng)
    assert (root.visits, move) == ([6, 2, 2, 6, 0, 0, 0], 3)
    assert lesson._findings(root)["q"] == 0.5
    ((_, move),) = lesson.gumbel_search(judge, [after(lesson, [6, 0, 6, 0, 6])], 16, rng)
    assert move == 6  # the hunch's last, once the six others are proven to lose


def test_with_nothing_to_find_the_knockout_draws_from_the_hunch():
    lesson, rng = load(BOARD_GAME, TEMPERATURE_MOVES=1), np.random.default_rng(0)

    def judge(nodes):
        for node in nodes:
            node.priors = [0.4] + [0.1] * 6
        return [0.0] * len(nodes)

    positions = [after(lesson, [])] * 1_000 + [after(lesson, [3])] * 20
    firsts = [move == 0 for _, move in lesson.gumbel_search(judge, positions, 4, rng)]
    assert (np.mean(firsts[:1_000]), all(firsts[1_000:])) == (approx(0.4, abs=0.04), True)


def test_an_example_takes_the_improved_policy_or_else_the_visits():
    lesson = load(BOARD_GAME, GAME="tic_tac_toe")
    found = {"visits": [1, 3, 0, 0, 0], "q": 1}
    for more, expected in ({}, [0.25, 0.75, 0, 0, 0]), ({"pi": [1, 0, 0, 0, 0]}, [1, 0, 0, 0, 0]):
        game = record(X_WINS, searches=[found | more])
        assert lesson.examples_from(lesson.load_game(), game)[0][2].tolist() == expected


def test_openings_leave_something_to_search_even_in_a_short_game():
    lesson, rng = load(BOARD_GAME, GAME="tic_tac_toe"), np.random.default_rng(0)
    openings = [lesson.random_opening(lesson.load_game(), rng) for _ in range(200)]
    assert {position.move_number() for position in openings} == set(range(7))
    assert not any(map(lesson.can_win_at_once, openings))


def test_the_pace_falls_at_the_end_unless_told_not_to():
    lesson = load(BOARD_GAME, TOTAL_STEPS=100)
    assert [lesson.pace_at(step) for step in (0, 50, 75, 105)] == [1, 1, 0.5, 0.01]
    lesson.SETTLING_SHARE = 0
    assert lesson.pace_at(105) == 1


def test_the_benchmark_counts_blunders_by_stage():
    lesson = load(BOARD_GAME, FILTERS=2, HIDDEN_UNITS=2)
    threat = [2, 0, 2, 0, 2]  # the search will block in column 2
    solved = [Solved(0, threat, [2]), Solved(1, threat, [5]), Solved(2, threat, list(range(7)))]
    shares = blunders(lesson, lesson.build_network(lesson.load_game()), solved, 10)
    assert [float(text.split("%")[0]) for text in shares.values()] == [0, 100, 0, 33.3, 50]


@pytest.mark.parametrize("game", ["connect_four", "tic_tac_toe"])
def test_the_movers_counters_come_first(game):
    lesson = load(BOARD_GAME, GAME=game)
    x_to_move, o_to_move = lesson.planes([after(lesson, [0, 1]), after(lesson, [0, 1, 2])])
    assert x_to_move[0, :3].T.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert o_to_move[0, :3].T.tolist() == [[0, 1, 0], [1, 0, 1], [1, 1, 1]]


def test_a_mirrored_position_has_mirrored_moves():
    lesson = load(BOARD_GAME)

    def example(column):
        position = after(lesson, [column] * 6)
        shares = np.eye(6)[1 if column == 0 else 4]  # the third column from the full one
        return lesson.planes([position])[0], position.legal_actions(), shares, 1.0

    assert all((x[0] == x[1]).all() for x in lesson.make_batch([example(0), example(6)], 7))


def test_outcomes_belong_to_the_mover_and_draws_are_kept():
    lesson = load(BOARD_GAME, GAME="tic_tac_toe", GAMMA=0.5, SEARCH_SHARE=0, MAX_EPISODE_STEPS=9)
    for moves, expected in (X_WINS, [1 / 16, -1 / 8, 1 / 4, -1 / 2, 1]), (DRAW, [0] * 9):
        Path("game").write_text(json.dumps(record(moves)))
        assert [z for *_, z in lesson.read_game(lesson.load_game(), Path("game"))] == expected


@pytest.mark.parametrize(
    ("multiplier", "kl", "expected"),
    [(3, 0.21, 2), (3, 0.19, 3), (3, 0.06, 3), (3, 0.04, 4.5), (9, 0, 10), (0.12, 1, 0.1)],
)
def test_the_multiplier(multiplier, kl, expected):
    assert load(BOARD_GAME, KL_TARGET=0.1).adapted_multiplier(multiplier, kl) == expected


def test_explained_variance():
    explained, z = load(BOARD_GAME).explained_variance, np.array([1.0, -1.0])
    assert [explained(z, z), explained(z / 2, z), explained(0 * z, z)] == [1, 0.75, 0]
    assert explained(z, 0 * z) == 0


def test_an_update_masks_illegal_moves_and_stops_early():
    lesson, rng = load(BOARD_GAME, **SMALL, PASSES=5, KL_TARGET=1), np.random.default_rng(0)
    agent, position = lesson.Agent(lesson.load_game()), after(lesson, [0, 1, 2, 4, 3])
    agent.network.set_weights([0 * w for w in agent.network.get_weights()])
    agent.buffer.append((lesson.planes([position])[0], [5, 6, 7, 8], np.eye(4)[1], -1.0))
    signals = agent.update(rng)
    assert (signals["policy_loss"], signals["value_loss"]) == approx((math.log(4), 1))
    assert (signals["passes"], signals["multiplier"]) == approx((5, 1.5))
    lesson.KL_TARGET = 1e-9
    signals = agent.update(rng)
    assert (signals["passes"], signals["multiplier"]) == approx((1, 1))
    assert int(agent.optimizer.iterations) == 6
    lesson.KL_TARGET = 1  # at the pace of 1 it would rise, as above
    assert agent.update(rng, pace=1e-6)["multiplier"] == approx(1 / 1.5)


def test_the_network_itself_improves_and_takes_the_title():
    lesson = load(BOARD_GAME, **SMALL | {"SIMULATIONS": 20, "N_GAMES": 64, "FILTERS": 16})
    vars(lesson).update(BATCH_SIZE=64, HIDDEN_UNITS=64, ARENA_GAMES=100, ARENA_SIMULATIONS=0)
    game, rng = lesson.load_game(), np.random.default_rng(0)
    agent = lesson.Agent(game)
    first = agent.policy.get_weights()
    lost, lines = lost_lines(lesson, agent.policy)
    assert lesson.arena(agent, rng) == 0.5  # against itself, with the colours swapped
    games = lesson.self_play(game, agent.champion, rng)
    for round_ in range(60):
        for finished in next(games):
            Path("game").write_text(json.dumps(finished))
            agent.buffer.extend(lesson.read_game(game, Path("game")))
        for _ in range(6 * (round_ > 10)):
            agent.update(rng)
        if round_ % 20 == 19:
            lesson.arena(agent, rng)
    lost_now, lines_now = lost_lines(lesson, agent.policy)
    assert lost_now / lines_now < 0.4 * lost / lines

    best = agent.policy.get_weights()
    agent.network.set_weights(first)
    assert lesson.arena(agent, rng) < 0.5
    assert all(map(np.array_equal, best, agent.policy.get_weights()))


def trainer(feed, **constants):
    """Run the trainer alone. `feed` puts files into its folder of games once that is there."""
    lesson = ready(BOARD_GAME, **SMALL | {"ROLE": "trainer"} | constants)
    real = lesson.Run.keep_going
    feeds, deadline = [lambda: feed(lesson, Path("run/games"))], time.monotonic() + 120

    def keep_going(run):
        while feeds:
            feeds.pop()()
        assert time.monotonic() < deadline, "it is still waiting for games"
        return real(run)

    lesson.Run.keep_going = keep_going
    lesson.main([])
    return lesson


def test_stray_files_are_skipped_and_a_restart_counts_nothing_twice(capsys):
    text = json.dumps(record(X_WINS))
    strays = [
        "",
        text[:40],
        "[]",
        "[" * 10**5,
        text.replace("[1,", "[NaN,"),
        text.replace(": 0}", ": 7}"),
    ]
    changes = [{"game": "chess"}, {"format": 2}, {"searches": [{"visits": [1], "q": 0}]}]
    changes += [{"searches": [{"visits": [1] * 5, "q": 0, "pi": [1, 0, 0, 0, math.nan]}]}]
    strays += [json.dumps(record(X_WINS, **change)) for change in changes]
    strays += [json.dumps(record(moves)) for moves in ([0, 0], [0, 1], [*X_WINS, 5], ["0"])]

    def feed(lesson, games):
        for i, stray in enumerate(strays):
            (games / f"0_{i}.json").write_text(stray)
        (games / "0_folder").mkdir()
        for moves in X_WINS, DRAW, X_WINS:
            lesson.write_game(games.parent, record(moves))

    first = trainer(feed, TOTAL_STEPS=14, BUFFER_SIZE=12)
    assert capsys.readouterr().err.count("Skipping") == len(strays) + 1
    assert (first.run.step, len(first.agent.taken_in)) == (14, 2)
    assert first.agent.used.items == first.agent.taken_in  # its released name
    again = trainer(lambda *_: None, TOTAL_STEPS=14, BUFFER_SIZE=12)
    assert [x[3] for x in again.agent.buffer] == [x[3] for x in first.agent.buffer]
    assert [x[3] for x in again.agent.buffer] == [0.25, -0.25, 0.25] + [0] * 9  # mostly q
    assert trainer(lambda *_: None, TOTAL_STEPS=15, BUFFER_SIZE=12).run.step == 19
    assert set(table("episodes")["return"]) <= {0, 0.5, 1}


def test_self_play_is_told_to_wait_for_a_trainer_that_is_far_behind():
    def feed(lesson, games):
        for i in range(503):
            (games / f"{i}.json").write_text(json.dumps(record(X_WINS)))

    trainer(feed, TOTAL_STEPS=5)
    assert Path("run/games/.wait").exists()
    trainer(lambda *_: None, TOTAL_STEPS=25)
    assert not Path("run/games/.wait").exists()


def answer(monkeypatch, replies):
    """Type these replies, and after them always the first legal move."""
    replies = list(replies)

    def typed(prompt):
        return replies.pop(0) if replies else prompt.split("(")[1].split(")")[0].split(",")[0]

    monkeypatch.setattr("builtins.input", typed)


@pytest.mark.parametrize(
    ("game", "board"), [("chess", "| r | n | b |"), ("connect_four", "0123456")]
)
def test_a_game_end_to_end(game, board, capsys, monkeypatch):
    def feed(lesson, _):
        games = lesson.self_play(lesson.agent.game, lesson.agent.champion, lesson.run.rng)
        for finished in [finished for _ in range(8) for finished in next(games)]:
            lesson.write_game(Path("run"), finished)

    short = {"GAME": game, "MAX_EPISODE_STEPS": 8, "BATCH_SIZE": 2, "STEPS_PER_UPDATE": 4}
    first = trainer(feed, TOTAL_STEPS=20, **short)
    second = trainer(feed, TOTAL_STEPS=40, **short)
    assert 0 < int(first.agent.optimizer.iterations) < int(second.agent.optimizer.iterations)
    assert set(table("episodes")["length"]) <= {7, 8}

    answer(monkeypatch, ["", "9", "Ke5", "é"])
    train(BOARD_GAME, ROLE="play", YOU_START=False, PLAY_SIMULATIONS=2)
    output = capsys.readouterr().out
    assert (output.count("not a legal move"), board in output) == (4, True)
    assert output.rstrip().endswith(("A draw.", "The network wins.", "You win."))
    with pytest.raises(SystemExit, match="2"):
        watch.main(["run"])
    assert "--role play" in capsys.readouterr().err


def test_self_play_picks_up_a_new_best_and_stops_when_told():
    trainer(lambda x, games: x.write_game(games.parent, record(DRAW)), TOTAL_STEPS=1)
    Path("run/games/.enough").unlink()
    lesson, verdicts = ready(BOARD_GAME, ROLE="self-play"), []

    def self_play(game, judge, rng):
        for act in promote, Path("run/games/.enough").touch:
            verdicts.extend(judge([lesson.Node(game.new_initial_state())]))
            act()
            yield []

    def promote():
        network = saved_policy()
        network.set_weights([w + 1 for w in network.get_weights()])
        network.save("run/policy.keras")

    lesson.self_play = self_play
    lesson.main([])
    assert verdicts == [0, approx(1)]


def test_a_released_run_goes_on_with_its_own_games_and_a_threads():
    with zipfile.ZipFile(TESTS / "format_1_runs.zip") as archive:
        archive.extractall(members=[m for m in archive.namelist() if m.startswith(BOARD_GAME)])
    constants = json.loads(Path(BOARD_GAME, "settings.json").read_text())["constants"]
    with np.load(Path(BOARD_GAME, "checkpoint.npz")) as file:
        used, (step, *_) = json.loads(file["used/0"].tobytes()), json.loads(file["progress"].item())
    unused = sorted(f for f in Path(BOARD_GAME, "games").glob("*.json") if f.name not in used)
    for file in unused[2:]:
        file.unlink()
    old_games = {*used, unused[0].name, unused[1].name}
    enough = step + 2 * 9 + 1  # more than two games of tic-tac-toe can hold
    lesson = without_drawing(load(BOARD_GAME, **constants | {"TOTAL_STEPS": enough}))
    lesson.SEARCH_SHARE = lesson._DEFAULTS["SEARCH_SHARE"]  # as when no flag names it
    lesson._SelfPlayProcess = lambda folder, *_: lesson._SelfPlayThread(folder)
    lesson.main([])
    assert (lesson.SEARCH_SHARE, lesson.CANDIDATES, lesson.SETTLING_SHARE) == (0.5, 0, 0)
    assert lesson._predates("CANDIDATES", BOARD_GAME, BOARD_GAME)  # for the next time too
    assert lesson.agent.taken_in[: len(used)] == used
    assert set(lesson.agent.taken_in) > old_games
    assert len(lesson.agent.buffer) == lesson.run.step
    assert not [t for t in threading.enumerate() if isinstance(t, lesson._SelfPlayThread)]


def test_a_self_player_settles_in_and_hides_the_gpu_before_it_plays():
    lesson, calls = load(BOARD_GAME), mock.Mock()
    lesson._settle_as_child, lesson.tf, lesson.be_self_player = calls.settle, calls.tf, calls.play
    lesson.self_play_process(Path("run"), 3)
    hide = mock.call.tf.config.set_visible_devices([], "GPU")
    assert calls.mock_calls == [mock.call.settle(), hide, mock.call.play(Path("run"))]


def test_without_evaluations_only_the_final_games_are_played(capsys):
    trainer(lambda x, _: x.write_game(Path("run"), record(DRAW)), TOTAL_STEPS=1, EVAL_EPISODES=0)
    assert len(table("episodes")["step"]) == len(table("evaluations")["step"]) == 0
    assert len(json.loads(Path("run/final.json").read_text())["returns"]) == 2
    assert "2/2" in capsys.readouterr().err  # the bar


def test_a_game_is_kept_when_windows_refuses_to_rename_it():
    lesson = load(BOARD_GAME, GAME="tic_tac_toe")
    Path("games").mkdir()
    with mock.patch("os.replace", side_effect=PermissionError):
        lesson.write_game(Path(), record(DRAW))
    (file,) = Path("games").iterdir()
    assert (file.name.startswith("."), json.loads(file.read_text())) == (False, record(DRAW))


def test_bad_games_and_roles_are_refused(capsys, monkeypatch):
    cases = [({"GAME": game}, "--game") for game in ("nonesuch", "backgammon", "go(colour=1)")]
    cases += [({"ROLE": "coach"}, "--role"), ({"ROLE": "play", "RUN_DIR": ""}, "--run-dir")]
    cases += [({"ROLE": role}, "Start the trainer") for role in ("play", "self-play")]
    cases += [({"N_GAMES": 10_000, "SIMULATIONS": 10**6}, "--n-games")]
    cases += [({"BUFFER_SIZE": 10**12, "TOTAL_STEPS": 10**12}, "--buffer-size")]
    cases += [({"FILTERS": 10_000, "HIDDEN_UNITS": 10_000}, "--filters")]
    cases += [({"PLAY_SIMULATIONS": 10**6, "FINAL_GAMES": 10_000}, "--play-simulations")]
    for constants, cause in cases:
        code, message = failure(capsys, BOARD_GAME, **constants)
        assert (code, cause in message, os.listdir()) == (2, True, [])
    monkeypatch.setitem(sys.modules, "pyspiel", None)
    assert "pip install open_spiel" in failure(capsys, BOARD_GAME)[1]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_killing_every_role_loses_no_game_and_no_network(capsys):
    def games():
        return {file.name for file in Path("run/games").glob("[!.]*")}

    busy = {
        "CHECKPOINT_SECONDS": 0,
        "ARENA_EVERY": 200,
        "N_GAMES": 1,
        "STEPS_PER_UPDATE": 200,
        "SIMULATIONS": 40,
    }  # it saves all the time, so it is killed in mid-write
    process = start(BOARD_GAME, N_WORKERS=1, TOTAL_STEPS=10**9, **SMALL | busy)
    try:
        wait_until(lambda: len(games()) > 3)
        (first,) = spawned_by(process.pid)
        first.send_signal(signal.SIGINT)
        count = len(games())
        wait_until(lambda: len(games()) > count + 5)
        assert spawned_by(process.pid) == [first]  # Ctrl-C is for the trainer alone
        first.send_signal(signal.SIGKILL)
        wait_until(lambda: set(spawned_by(process.pid)) - {first})  # it is replaced
        children = psutil.Process(process.pid).children()
    finally:
        process.kill()
        finish(process)
    wait_until(lambda: all_gone(children))

    count = len(games())  # another machine's self-play goes on without a trainer
    load(BOARD_GAME, N_GAMES=1).be_self_player(Path("run"), lambda: len(games()) > count + 3)
    total = sum(
        len(json.loads(Path("run/games", name).read_text())["searches"]) for name in games()
    )
    lesson = trainer(lambda *_: None, TOTAL_STEPS=total, **busy | {"CHECKPOINT_SECONDS": 60})
    assert (sorted(lesson.agent.taken_in), lesson.run.step) == (sorted(games()), total)
    assert "Skipping" not in capsys.readouterr().err


def test_the_rating_comes_from_a_second_match_and_only_a_new_champion_has_one():
    lesson = load(BOARD_GAME, **SMALL)
    assert [lesson.elo_gap(p) for p in (0.5, 10 / 11, 0)] == approx([0, 400, -400 * math.log10(99)])
    agent, shares = lesson.Learner(lesson.load_game()), [0.9, 1 / 11, 0.5]
    lesson.duel = lambda *_: shares.pop(0)
    assert (lesson.arena(agent, None), agent.gain) == (0.9, approx(-400))
    assert (lesson.arena(agent, None), agent.gain) == (0.5, 0)
