"""Jump: run along the ground, and clear each obstacle that comes.

**Action.** 0 runs on, and 1 jumps. In the air neither does anything, so the skill is all timing.

**Observation.** The runner's height and upward speed, the distance to the next obstacle, that
obstacle's width and height, and the pace, which differs from one episode to the next. The distance
is measured *from the runner*. Two places along the track would hold the same fact, but the network
would have to learn to subtract them, and they would grow without limit.

**Reward.** 1 for each obstacle cleared. A crash is not fined. It ends the episode, and losing all
later rewards is penalty enough. That works only because rewards are positive: where every step
costs something, an agent will crash on purpose.
"""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image, ImageDraw

LEAP, GRAVITY = 0.5, 0.1  # a jump lasts 11 steps and is 1.5 high
PACES = 0.3, 0.5  # the range of the distance run in a step
GAPS = 5.0, 9.0  # the range of the distance between obstacles
WIDTHS, HEIGHTS = (0.5, 1.2), (0.5, 1.0)  # the ranges of their sizes


class Jump(gym.Env[np.ndarray, np.int64]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = gym.spaces.Discrete(2)
        self.observation_space = gym.spaces.Box(-3, 3, (6,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.height, self.rise, self.pace = 0.0, 0.0, self.np_random.uniform(*PACES)
        self.next_obstacle()
        return self.observe(), {}

    def next_obstacle(self) -> None:
        self.distance = self.np_random.uniform(*GAPS)  # to its near side
        self.width, self.top = self.np_random.uniform(*WIDTHS), self.np_random.uniform(*HEIGHTS)

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, Any]:
        self.rise = LEAP if action == 1 and self.height == 0 else self.rise - GRAVITY
        self.height += self.rise
        if self.height < 1e-9:  # not 0, since rounding can leave a landing a hair short
            self.height, self.rise = 0.0, 0.0
        self.distance -= self.pace  # less than any width, so nothing slips by between two steps
        crashed = -self.width <= self.distance <= 0 and self.height < self.top
        cleared = self.distance < -self.width
        if cleared:
            self.next_obstacle()
        return self.observe(), float(cleared), crashed, False, {}

    def observe(self) -> np.ndarray:
        obstacle = [self.distance / 3 - 1, self.width - 1, self.top - 1]
        return np.array([self.height, self.rise / LEAP, *obstacle, self.pace * 5 - 2], np.float32)

    def scripted_action(self) -> int:
        """Jump so as to be highest above the obstacle's middle."""
        return int(self.distance + self.width / 2 < self.pace * (LEAP / GRAVITY + 1))

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        image = Image.new("RGB", (400, 140), "ivory")
        pen, near, feet = ImageDraw.Draw(image), 50 + 36 * self.distance, 120 - 36 * self.height
        pen.rectangle([0, 120, 400, 140], "tan")
        pen.rectangle([near, 120 - 36 * self.top, near + 36 * self.width, 120], "seagreen")
        pen.polygon([(50, feet), (41, feet - 24), (59, feet - 24)], "firebrick")
        pen.circle([50, feet - 31], 7, "firebrick")
        return np.array(image)
