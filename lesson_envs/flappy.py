"""Flappy: keep a bird in the air, and steer it through the gaps in a row of pipes.

**Action.** 0 lets it fall, and 1 flaps.

**Observation.** The bird's height and upward speed, the distance to the next pipe, and how far that
pipe's gap is above the bird. The last could be left for the network to work out from two heights.
But it is the number that decides nearly every move, and handing it over saves learning it.

**Reward.** 1 for each pipe passed, which is the score on the screen, and 0.1 for each step alive.
A bird that flaps at random hardly ever gets through the first pipe, so from the score alone nearly
every episode would earn 0, and teach nothing. Adding a helper like this is called **reward
shaping**. It is safe here, since the only way to stay alive is to pass pipes. `info["score"]` has
the pure score.
"""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image, ImageDraw

FLAP, GRAVITY = 0.07, 0.025  # the floor is at -1 and the ceiling at 1
SPEED = 0.1  # the distance flown in a step
SPACING, PIPE_WIDTH = 1.7, 0.3  # the distance between two pipes, and through one
HALF_GAP = 0.2  # how far the bird's centre may be from the gap's
ALIVE = 0.1  # the reward for a step


class Flappy(gym.Env[np.ndarray, np.int64]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = gym.spaces.Discrete(2)
        self.observation_space = gym.spaces.Box(-6, 6, (4,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.height, self.rise, self.score = 0.0, 0.0, 0
        self.next_pipe()
        return self.observe(), {"score": self.score}

    def next_pipe(self) -> None:
        self.distance, self.gap = SPACING, self.np_random.uniform(-0.45, 0.45)

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, Any]:
        self.rise = FLAP if action == 1 else self.rise - GRAVITY
        self.height += self.rise
        self.distance -= SPEED
        passed = self.distance < -PIPE_WIDTH
        if passed:
            self.score += 1
            self.next_pipe()
        hit_pipe = self.distance <= 0 and abs(self.height - self.gap) > HALF_GAP
        crashed = hit_pipe or abs(self.height) > 1
        reward = 0.0 if crashed else ALIVE + passed
        return self.observe(), reward, crashed, False, {"score": self.score}

    def observe(self) -> np.ndarray:
        to_gap = 3 * (self.gap - self.height)  # stretched, since small differences matter
        return np.array([self.height, 10 * self.rise, self.distance, to_gap], np.float32)

    def scripted_action(self) -> int:
        """Flap whenever falling would take the bird into the lowest quarter of the gap."""
        return int(self.height + self.rise - GRAVITY < self.gap - HALF_GAP / 2)

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        image = Image.new("RGB", (340, 280), "skyblue")
        pen, near, gap = ImageDraw.Draw(image), 60 + 140 * self.distance, 140 - 140 * self.gap
        far, opening = near + 140 * PIPE_WIDTH, 140 * HALF_GAP + 8  # 8 is the bird's radius
        pen.rectangle([near, 0, far, gap - opening], "forestgreen")
        pen.rectangle([near, gap + opening, far, 280], "forestgreen")
        pen.circle([60, 140 - 140 * self.height], 8, "gold", outline="black")
        pen.text((170, 8), str(self.score), "white", anchor="ma", font_size=32)
        return np.array(image)
