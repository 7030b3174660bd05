"""VideoOffload: analyse each clip from a camera on the device, or send it to a server.

A clip arrives every second. The device is too slow to do them all, and clips queue up for it. The
server is fast, but a clip must first queue for a wireless link, whose speed wanders, and then wait
behind other people's work, which wanders too.

**Action.** 0 keeps the clip, and 1 sends it.

**Observation.** The clip's size and the work that it needs, the seconds of backlog on the device
and on the link, the link's speed and the server's load. These are all things that a real device
could measure. Show an agent anything else, and it will be lost outside the simulator.

**Reward.** Minus the seconds until the clip's result is ready. A clip that would miss the deadline
is dropped, and costs the whole deadline. That keeps queues and rewards bounded, so that one bad
spell cannot swamp everything else that the agent learns. All rewards are negative, which is safe
only because no action can end the episode.
"""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image, ImageDraw

DEADLINE = 5.0  # seconds
MEGABYTES, WORK = (0.5, 3.0), (0.3, 3.0)  # a clip's size, and its seconds on the device
LINK_SPEEDS = 0.7, 3.0  # megabytes a second
SERVER_SPEEDUP, SERVER_WAIT = 10.0, 2.0  # against the device; and seconds of waiting at full load
WANDER = 0.1  # the typical change in a second, as a share of the range


class VideoOffload(gym.Env[np.ndarray, np.int64]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = gym.spaces.Discrete(2)
        self.observation_space = gym.spaces.Box(-2, 3, (6,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.backlogs = [0.0, 0.0]  # seconds, on the device and on the link
        self.link_speed, self.load = self.np_random.uniform(*LINK_SPEEDS), self.np_random.random()
        self.next_clip()
        return self.observe(), {}

    def next_clip(self) -> None:
        self.size, self.work = self.np_random.uniform(*MEGABYTES), self.np_random.uniform(*WORK)

    def times(self, action: int) -> tuple[float, float]:
        """Return how long the clip would hold up its queue, and when its result would be ready."""
        if action == 0:
            return self.work, self.backlogs[0] + self.work
        upload = self.size / self.link_speed
        on_server = SERVER_WAIT * self.load + self.work / SERVER_SPEEDUP
        return upload, self.backlogs[1] + upload + on_server

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, Any]:
        busy, delay = self.times(int(action))
        if delay < DEADLINE:
            self.backlogs[action] += busy
        self.backlogs = [max(backlog - 1, 0) for backlog in self.backlogs]  # a second passes
        self.link_speed = self.wander(self.link_speed, *LINK_SPEEDS)
        self.load = self.wander(self.load, 0, 1)
        self.next_clip()
        return self.observe(), -min(delay, DEADLINE), False, False, {}

    def wander(self, value: float, low: float, high: float) -> float:
        return min(max(value + self.np_random.normal(0, WANDER * (high - low)), low), high)

    def observe(self) -> np.ndarray:
        numbers = [self.size, self.work, *self.backlogs, self.link_speed, 2 * self.load]
        return np.array(numbers, np.float32) - 1  # roughly centred on 0

    def scripted_action(self) -> int:
        """Choose whichever is quicker for this clip, with no thought for the clips behind it."""
        return int(self.times(1)[1] < self.times(0)[1])

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        image = Image.new("RGB", (360, 170), "white")
        pen = ImageDraw.Draw(image)
        bars = {
            "device backlog": self.backlogs[0] / DEADLINE,
            "link backlog": self.backlogs[1] / DEADLINE,
            "link speed": self.link_speed / LINK_SPEEDS[1],
            "server load": self.load,
        }
        for row, (name, share) in enumerate(bars.items()):
            pen.text((6, 42 + 32 * row), name, "black", font_size=16)
            pen.rectangle([130, 42 + 32 * row, 130 + 220 * share, 62 + 32 * row], "steelblue")
        clip = f"next clip: {self.size:.1f} MB, {self.work:.1f} s of work"
        pen.text((6, 8), clip, "black", font_size=16)
        return np.array(image)
