"""The two Pong lessons: frames, the frame buffer, the LSTM, and Hogwild's processes."""

import os
import signal
import sys
from pathlib import Path

import gymnasium as gym
import keras
import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import check_env
from pytest import approx
from support import (
    OFFLINE,
    PIXELS,
    all_gone,
    failure,
    finish,
    load,
    spawned_by,
    start,
    table,
    tensor,
    toy,
    train,
    wait_for_episodes,
    wait_until,
)

from tools import watch

DQN, A3C, COMET = "dqn_pong", "a3c_pong", "lesson_envs:Comet-v0"


def test_one_picture_of_the_comet_tells_nothing():
    env, rightwards = gym.make(COMET, render_mode="rgb_array"), {}
    check_env(env.unwrapped)
    for seed in range(1_200):
        column = env.reset(seed=seed)[0].max(axis=0).argmax()
        rightwards.setdefault(column, []).append(env.step(1)[1])
    assert [np.mean(rewards) for rewards in rightwards.values()] == approx([0.5] * 6, abs=0.12)


@pytest.mark.parametrize("channels", [(), (1,), (3,)])
def test_shrinking_averages_and_erases(channels):
    picture = np.full((24, 48, *channels), 100, np.uint8)
    picture[:2, :2], picture[-2:, -4:] = 200, 70
    expected = np.zeros((12, 12))
    expected[0, 0], expected[-1, -1] = 50, 30
    assert load(DQN, ENV_ID="any", FRAME_SIZE=12).shrink(picture).tolist() == expected.tolist()
    plain = load(DQN, ENV_ID="any", FRAME_SIZE=12, ERASE_BACKGROUND=False).shrink(picture)
    assert plain.diagonal()[[0, 1, -1]].tolist() == [150, 100, 70]


def test_frame_skip_adds_rewards_and_stops_at_the_end():
    env = load(DQN, FRAME_SKIP=4, **toy("Faulty", DQN, fault=None)).make_env()
    env.reset(seed=0)
    assert [env.step(0)[1:3] for _ in range(3)] == [(4, False), (4, False), (2, True)]


def test_pong_shows_two_paddles_and_a_ball_and_has_a_time_limit(capfd):
    env = load(A3C, MAX_EPISODE_STEPS=20).make_env()
    env.reset(seed=0)
    frames, _, _, truncated, _ = zip(*[env.step(0) for _ in range(20)], strict=True)
    assert truncated == (False,) * 19 + (True,)
    thirds = [np.hsplit(frame, [7, 35]) for frame in frames if np.count_nonzero(frame) < 40]
    assert any(all(part.any() for part in parts) for parts in thirds)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", [*PIXELS, OFFLINE])
def test_a_missing_emulator_prints_its_install_command(name, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    code, message = failure(capsys, name, ENV_ID="ALE/Pong-v5")
    assert (code, "pip install ale-py" in message) == (2, True)


@pytest.mark.parametrize("name", PIXELS)
def test_numbers_are_refused(name, capsys):
    code, message = failure(capsys, name, ENV_ID="CartPole-v1")
    assert (code, "pictures" in message) == (2, True)


def test_huber_loss():
    assert float(load(DQN).value_loss(tensor([1, 2]), tensor([0.5, 5]))) == (0.125 + 2.5) / 2


@pytest.mark.parametrize("seed", range(4))
def test_the_frame_buffer_agrees_with_keeping_every_stack(seed):
    """Episodes of random lengths, in rings that wrap around many times. A frame is its number."""
    rng = np.random.default_rng(seed)
    stack, n_step = rng.integers(1, 5, size=2).tolist()
    sizes = {"BUFFER_SIZE": 4 * (stack + n_step), "N_ENVS": 2, "FRAME_SIZE": 1, "BATCH_SIZE": 200}
    lesson = load(DQN, FRAME_STACK=stack, N_STEP=n_step, GAMMA=0.5, WARMUP_STEPS=0, **sizes)
    buffer, playing, home, fatal = lesson.ReplayBuffer(), [[], []], {}, set()

    def stack_at(episode, t):
        return [episode[max(0, t - back)] for back in reversed(range(stack))]

    for frame in range(1, 250):
        episode, ending = playing[frame % 2], rng.integers(7)
        home[frame] = episode
        fatal |= {frame} if episode and ending == 0 else set()
        buffer.add(frame % 2, frame, len(episode), frame + 1, frame + 2, frame in fatal)
        episode.append(frame)
        if len(episode) > 1 and ending < 2:
            playing[frame % 2] = []
        drawn = zip(*buffer.sample(rng), strict=True) if buffer.ready() and frame % 5 == 0 else []
        for seen, action, reward, later, discount in drawn:
            episode = home[seen[-1].item()]
            t = episode.index(seen[-1].item())
            ahead = episode[t + 1 : t + 1 + n_step]
            assert seen.ravel().tolist() == stack_at(episode, t)
            assert later.ravel().tolist() == stack_at(episode, t + len(ahead))
            assert action == ahead[0] + 1
            assert reward == sum(0.5**i * (x + 2) for i, x in enumerate(ahead))
            assert discount == (0 if ahead[-1] in fatal else 0.5 ** len(ahead))
    assert buffer.ready()
    assert buffer.frames.nbytes == sizes["BUFFER_SIZE"]  # one byte for each dot, once


def test_learning_sees_clipped_rewards_and_the_curve_real_ones():
    edit = 'total += finite("a reward", float(reward))', "total += 7.0"
    lesson = train(DQN, edit, TOTAL_STEPS=50, **toy("Constant", DQN))
    assert (set(table("episodes")["return"]), lesson.agent.buffer.rewards.max()) == ({7}, 1)


@pytest.fixture(scope="module")
def hogwild():
    small = {"FRAME_SKIP": 1, "FRAME_SIZE": 21, "HIDDEN_UNITS": 8, "ROLLOUT_STEPS": 7}
    lesson = load(A3C, ENV_ID=COMET, GAE_LAMBDA=0, MAX_GRADIENT_NORM=0.01, **small)
    agent = lesson.Agent(lesson.make_env())
    agent.shared.weights += np.random.default_rng(0).normal(0, 0.1, len(agent.shared.weights))
    agent.pull()
    return lesson, agent


def test_our_lstm_is_the_one_in_keras(hogwild):
    network, cell = hogwild[1].network, keras.layers.LSTMCell(8, use_bias=False)
    cell.build((None, 32))
    cell.set_weights([np.eye(32), *network.recall.get_weights()])
    seen, output, store = (
        keras.random.normal((2, n), seed=n + i) for i, n in enumerate([32, 8, 8])
    )
    memory = network.remember(seen, keras.ops.hstack([output, store]))[1]
    assert memory.numpy() == approx(np.hstack(cell(seen, [output, store])[1]), abs=1e-6)


def test_a_rollout_is_replayed_as_it_was_played_across_an_episodes_end(hogwild):
    lesson, agent = hogwild
    worker = lesson.Worker(agent.shared.block, seed=0)
    assert worker.forward is lesson.numpy_forward
    worker.pull()
    worker.play()
    rollout, episodes = worker.play()
    frames, memory, ended, _, advantages, targets = rollout
    assert (ended.tolist(), episodes[0][1], memory.any()) == ([0, 0, 1, 0, 0, 0, 0], 10, True)
    replayed = agent.network.replay(frames, memory, ended)[1].numpy()
    assert replayed == approx(targets - advantages, abs=1e-4)
    gradient, _ = lesson.gradient(agent.network, worker.weights, rollout)
    assert np.linalg.norm(gradient) == approx(0.01, rel=1e-3)


def test_an_edited_network_is_played_by_tensorflow(capsys):
    lesson = load(A3C, ('"activation": "elu"', '"activation": "relu"'), FRAME_SIZE=12)
    network, frame, memory = lesson.Network(2), np.eye(12) * 200, lesson.blank_memory(1)
    value = lesson.fast_forward(network)(network.model.get_weights(), frame, memory[0])[1]
    assert value == approx(network.model([frame[None], memory])[1][0].numpy(), abs=1e-5)
    assert "TensorFlow will play" in capsys.readouterr().out


def test_two_views_of_shared_adam_are_one_keras_adam():
    lesson, block = load(A3C, LEARNING_RATE=0.1), bytearray(8 + 3 * 12)
    views, weights = [lesson.SharedAdam(block) for _ in range(2)], keras.Variable(np.zeros(3, "f"))
    adam = keras.optimizers.Adam(0.1, epsilon=1e-9)
    for i, g in enumerate(np.random.default_rng(0).standard_normal((6, 3), np.float32)):
        views[i % 2].apply(g)
        adam.apply([tensor(g)], [weights])
    assert (views[0].updates[0], views[0].weights) == (6, approx(weights.numpy(), abs=1e-4))


def test_a_clash_in_adam_cannot_throw_the_weights_far():
    adam = load(A3C, LEARNING_RATE=0.1).SharedAdam(bytearray(8 + 3 * 4))
    adam.m[:] = 1  # another worker's gradient, which has not reached v
    adam.apply(np.zeros(1, np.float32))
    assert adam.weights == approx([-0.8])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("victim", ["main", "worker"])
def test_nothing_outlives_the_run(victim, capsys):
    forever = {"TOTAL_STEPS": 10**9, "CHECKPOINT_SECONDS": 0.5, "MONITOR_SLEEP_SECONDS": 0.1}
    forever["ROLLOUT_STEPS"] = 2  # quicker to trace
    process = start(A3C, {"PYTHONUNBUFFERED": "1"}, N_WORKERS=1, **forever, **toy("Constant", A3C))
    try:
        wait_for_episodes(process)
        assert any("the monitor scored 1.0" in line for line in process.stdout)
        children, workers = psutil.Process(process.pid).children(), spawned_by(process.pid)
        maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        shared = [line for line in maps if "/dev/shm" in line or "pym-" in line]
        assert shared
        assert all(line.endswith("(deleted)") for line in shared)  # no name is left to clean up
        os.kill(process.pid if victim == "main" else workers[0].pid, signal.SIGKILL)
        code, output = finish(process)
    finally:
        process.kill()
    wait_until(lambda: all_gone(children))
    assert (code, "A worker died" in output) == ((-9, False) if victim == "main" else (1, True))
    watch.main(["run", "--episodes", "2"])
    assert "Mean return 1.00" in capsys.readouterr().out
