"""PongDifference: Atari's Pong, made plain enough for a network of dense layers.

When someone else's game does not suit a lesson, leave both alone, and put a view between them.

**Action.** 0 stays, 1 moves up and 2 moves down. The console's other three do the same again.

**Observation.** What has changed on the court since the last step, as 80x80 dots: 1 where something
has arrived, -1 where it has left, and 0 elsewhere. One such picture shows both place and direction,
and all that never moves drops out. So does a paddle at rest, which is the price of the trick.

**Reward.** The game's own: 1 for a point won and -1 for a point lost, until one side has 21.
"""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

try:
    from ale_py.env import AtariEnv
except ModuleNotFoundError as error:
    raise ImportError("PongDifference needs the Atari games. Run: pip install ale-py") from error

BUTTONS = [0, 2, 3]  # the console's numbers for our three actions
COURT = np.s_[34:194:2, ::2]  # every other dot, without the score and the borders
BACKGROUND = 87  # its shade of grey


class PongDifference(gym.Env[np.ndarray, np.int64]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.game: Any = AtariEnv(
            "pong", obs_type="grayscale", frameskip=4, repeat_action_probability=0.0
        )
        self.action_space = gym.spaces.Discrete(len(BUTTONS))
        self.observation_space = gym.spaces.Box(-1, 1, (80, 80))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.game.reset(seed=seed)
        # Pong has no luck of its own, so a few random moves before the serve vary the start.
        for button in self.np_random.choice(BUTTONS, self.np_random.integers(5, 15)):
            self.lit = self.game.step(button)[0][COURT] != BACKGROUND
        self.before = self.lit
        return np.zeros((80, 80), np.float32), {}

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, Any]:
        screen, reward, terminated, truncated, _ = self.game.step(BUTTONS[action])
        self.before, self.lit = self.lit, screen[COURT] != BACKGROUND
        return self.lit.astype(np.float32) - self.before, float(reward), terminated, truncated, {}

    def scripted_action(self) -> int:
        """Head for where the ball will be in one step, allowing for the paddle's own glide."""
        ball, paddle = row_of(self.lit[:, 10:70]), row_of(self.lit[:, 70:72])
        ball += ball - row_of(self.before[:, 10:70])
        paddle += (paddle - row_of(self.before[:, 70:72])) / 2
        return 0 if abs(ball - paddle) < 3 else 2 if ball > paddle else 1

    def render(self) -> Any:
        return self.game.ale.getScreenRGB() if self.render_mode else None


def row_of(lit: np.ndarray) -> float:
    """Return the mean row of the lit dots, or the middle row if there are none."""
    return float(np.nonzero(lit)[0].mean()) if lit.any() else 40.0
