"""CarRacingGrey: Gymnasium's CarRacing, made plain enough for a network of dense layers.

**Action.** 0 steers left, 1 goes straight and 2 steers right, each held for four pictures. The
original takes three real numbers, and most of their mixtures only spin the car. We also work the
accelerator, to hold one speed. Speed pays at once and steering only at the first bend, so an agent
that has the pedal learns to press it, and stops trying anything else.

**Observation.** The last two frames, so that turning shows, each cut from above the dashboard and
shrunk to 24x24 shades of grey. That is 1,152 numbers in place of 27,648. Grass and road are both a
middling grey, so we stretch the shades until grass is 0 and road is 1.

**Reward.** The game's own: 1,000 shared among the tiles of the track, less 0.1 a picture. A car
that has found no new tile for over a second is lost, and watching it would waste most of a run.
That episode is `truncated`, not `terminated`: the game could have gone on, and we stopped watching.
"""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

try:
    from gymnasium.envs.box2d.car_racing import CarRacing
except gym.error.DependencyNotInstalled as error:
    raise ImportError('CarRacingGrey needs Box2D. Run: pip install "gymnasium[box2d]"') from error

STEERING = [-0.3, 0.0, 0.3]  # for each action; full lock is 1
CRUISING_SPEED = 40  # slow enough for most bends, since there is no brake
HOLD = 4  # pictures in a step; the game has 50 a second
PATIENCE = 15  # steps without a new tile
DOTS = 24
WINDSCREEN = (6, 0, 90, 84)  # left, top, right, bottom: the picture without its dashboard
GRASS, ROAD = 160, 105  # their shades of grey, out of 255


class DrawnOnRequest(CarRacing):
    """The game draws every picture, which takes nearly all of its time. We need one in four."""

    def _render(self, mode: str) -> Any:
        return None

    def picture(self, mode: str) -> Any:
        return super()._render(mode)


class CarRacingGrey(gym.Env[np.ndarray, np.int64]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 50 / HOLD}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode, self.game = render_mode, DrawnOnRequest()
        self.action_space = gym.spaces.Discrete(len(STEERING))
        self.observation_space = gym.spaces.Box(0, 1, (2, DOTS, DOTS))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.game.reset(seed=seed)
        for _ in range(50):  # wait while the camera zooms in
            self.game.step(np.zeros(3))
        self.frame, self.idle_steps = self.look(), 0
        return np.stack([self.frame, self.frame]), {}

    def look(self) -> np.ndarray:
        grey = Image.fromarray(self.game.picture("state_pixels")).convert("L")
        small = np.array(grey.resize((DOTS, DOTS), Image.Resampling.BOX, WINDSCREEN), np.float32)
        return np.clip((GRASS - small) / (GRASS - ROAD), 0, 1)

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, Any]:
        assert self.game.car is not None
        total = 0.0
        for _ in range(HOLD):
            too_slow = self.game.car.hull.linearVelocity.length < CRUISING_SPEED
            controls = np.array([STEERING[action], 0.3 * too_slow, 0])  # wheel, accelerator, brake
            _, reward, terminated, _, _ = self.game.step(controls)
            total += reward
            if terminated:
                break
        self.idle_steps = 0 if total > 0 else self.idle_steps + 1
        before, self.frame = self.frame, self.look()
        return np.stack([before, self.frame]), total, terminated, self.idle_steps >= PATIENCE, {}

    def scripted_action(self) -> int:
        """Steer towards the road ahead."""
        road = np.nonzero(self.frame[13:16] > 0.68)[1]
        off_centre = road.mean() - (DOTS - 1) / 2 if len(road) else 0
        return 1 if abs(off_centre) < 1 else 2 if off_centre > 0 else 0

    def render(self) -> Any:
        return self.game.picture("rgb_array") if self.render_mode else None
