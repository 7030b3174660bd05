"""Paddle: slide along the floor to catch a falling ball. The one to copy first.

The ball falls at a slant and bounces off the walls. When it reaches the floor, the next one drops.

**Action.** 0 moves left, 1 stays and 2 moves right. With `continuous`, it is a speed from -1 to 1.

**Observation.** The paddle's place, the ball's place and height, and its sideways speed, each from
-1 to 1, since networks learn best from numbers of that size. Without the speed, two balls that will
land far apart would look the same. With `pixels` it is a 16x16 picture instead, in shades from 0
to 1. A still picture has no speed in it, so the ball leaves a fainter trail.

**Reward.** 1 for a catch, -1 for a miss, and nothing in between. Paying for staying under the ball
would be quicker to learn from, but would tell the agent how to play, and not only what we want.
Ten balls fall in an episode, so 10 is perfect.
"""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image, ImageDraw

FALL_STEPS = 15  # the steps that a ball takes to fall
BALL_SPEED = 0.12  # the most that it drifts in a step; the walls are at -1 and 1
PADDLE_SPEED = 0.15
REACH = 0.25  # half the paddle's width
DOTS = 16  # the side of the picture that the agent sees


class Paddle(gym.Env[np.ndarray, Any]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(
        self, continuous: bool = False, pixels: bool = False, render_mode: str | None = None
    ) -> None:
        self.continuous, self.pixels, self.render_mode = continuous, pixels, render_mode
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if continuous else gym.spaces.Discrete(3)
        picture, numbers = gym.spaces.Box(0, 1, (DOTS, DOTS)), gym.spaces.Box(-1, 1, (4,))
        self.observation_space = picture if pixels else numbers

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)  # seeds self.np_random, which must be the only source of luck
        self.paddle = 0.0
        self.drop_ball()
        return self.observe(), {}

    def drop_ball(self) -> None:
        self.ball, self.steps_to_fall = self.np_random.uniform(-1, 1), FALL_STEPS
        self.drift = self.np_random.uniform(-BALL_SPEED, BALL_SPEED)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Any]:
        push = min(max(float(action[0]), -1), 1) if self.continuous else int(action) - 1
        self.paddle = min(max(self.paddle + PADDLE_SPEED * push, -1), 1)
        self.ball += self.drift
        if abs(self.ball) > 1:
            self.ball, self.drift = bounce(self.ball), -self.drift
        self.steps_to_fall -= 1
        reward = 0.0
        if self.steps_to_fall == 0:
            reward = 1.0 if abs(self.ball - self.paddle) <= REACH else -1.0
            self.drop_ball()
        # The game never ends by itself. The time limit is set where it is registered.
        return self.observe(), reward, False, False, {}

    def observe(self) -> np.ndarray:
        if not self.pixels:
            height = 2 * self.steps_to_fall / FALL_STEPS - 1
            return np.array([self.paddle, self.ball, height, self.drift / BALL_SPEED], np.float32)
        # Edges are soft, so that a move of less than one dot still shows.
        picture, row = np.zeros((DOTS, DOTS), np.float32), FALL_STEPS - self.steps_to_fall
        if row > 0:
            picture[row - 1] = 0.5 * smudge(self.ball - self.drift)
        picture[row], picture[-1] = smudge(self.ball), smudge(self.paddle)
        return picture

    def scripted_action(self) -> Any:
        """Work out where the ball will land, and go there."""
        landing = bounce(self.ball + self.drift * self.steps_to_fall)
        push = min(max((landing - self.paddle) / PADDLE_SPEED, -1), 1)
        return np.array([push], np.float32) if self.continuous else round(push) + 1

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        image = Image.new("RGB", (300, 300), "midnightblue")
        pen, paddle, reach = ImageDraw.Draw(image), 150 + 140 * self.paddle, 140 * REACH
        pen.rectangle([paddle - reach, 285, paddle + reach, 295], "white")
        pen.circle([150 + 140 * self.ball, 290 - 280 * self.steps_to_fall / FALL_STEPS], 8, "gold")
        return np.array(image)


def bounce(place: float) -> float:
    """Mirror a place that lies beyond a wall."""
    return 2 - place if place > 1 else -2 - place if place < -1 else place


COLUMNS = np.linspace(-1, 1, DOTS)


def smudge(place: float) -> np.ndarray:
    """Return one row of the picture: brightest at this place, and dark from REACH away."""
    return np.maximum(1 - np.abs(COLUMNS - place) / REACH, 0)
