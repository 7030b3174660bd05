"""Bandwidth: admit or refuse requests for a share of a network link.

At each step one request arrives. It wants some of the link for some time, and offers a price.
There is about three times as much demand as the link can carry, so a cheap request that is admitted
now keeps out a better one later. Hotel rooms, airline seats and cloud servers pose the same puzzle.

**Action.** 0 refuses, and 1 admits. Admitting a request that does not fit counts as refusing it.
The lessons offer every action in every state, so an impossible one must do something harmless.

**Observation.** The request's size, its duration and its price for one unit for one step. Then how
much of the link is booked now, and 5 and 10 steps ahead: a full link that is about to clear is not
the same as one that will stay full. The price is given as a rate, because that, and not the total,
is what makes one request better than another.

**Reward.** The request's whole fee, on admission. Paid out step by step it would add up to the
same, but be mixed with the fees of other requests, and the agent would have to untangle them. It
is counted in tens, which keeps a typical reward near 1.
"""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image, ImageDraw

CAPACITY = 10  # units of bandwidth
LARGEST, LONGEST = 4, 20  # a request wants from 1 unit for 1 step up to this


class Bandwidth(gym.Env[np.ndarray, np.int64]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = gym.spaces.Discrete(2)
        self.observation_space = gym.spaces.Box(-1, 1, (6,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.booked = [0] * LONGEST  # the units in use now, and in each step to come
        self.next_request()
        return self.observe(), {}

    def next_request(self) -> None:
        """To learn from your own traffic, draw a row of your log here."""
        size, duration, price = self.np_random.random(3)
        self.size, self.duration = 1 + int(LARGEST * size), 1 + int(LONGEST * duration)
        self.price = float(price**2)  # most offers are low

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, Any]:
        fee = 0.0
        # Every booking starts at once, so no later step is fuller than this one.
        if action == 1 and self.booked[0] + self.size <= CAPACITY:
            for ahead in range(self.duration):
                self.booked[ahead] += self.size
            fee = self.price * self.size * self.duration
        self.booked = [*self.booked[1:], 0]
        self.next_request()
        return self.observe(), fee / 10, False, False, {}  # a link is never "over"

    def observe(self) -> np.ndarray:
        request = [self.size / LARGEST, self.duration / LONGEST, self.price]
        load = [self.booked[ahead] / CAPACITY for ahead in (0, 5, 10)]
        return np.array([2 * share - 1 for share in request + load], np.float32)

    def scripted_action(self) -> int:
        """Ask for a higher price, the fuller the link would become."""
        return int(self.price > 0.1 + 0.3 * (self.booked[0] + self.size) / CAPACITY)

    def render(self) -> Any:
        """Draw the bookings against time, with the request as an outline on top of them."""
        if self.render_mode is None:
            return None
        image = Image.new("RGB", (18 * LONGEST, 260), "white")
        pen, full = ImageDraw.Draw(image), 260 - 16 * CAPACITY
        for ahead, units in enumerate(self.booked):
            left, top = 18 * ahead, 260 - 16 * units
            pen.rectangle([left, top, left + 16, 260], "steelblue")
            if ahead < self.duration:
                pen.rectangle([left, top - 16 * self.size, left + 16, top], outline="darkorange")
        pen.line([0, full, image.width, full], "crimson")
        offer = f"{self.size} x {self.duration} steps, at {self.price:.2f}"
        pen.text((6, 6), offer, "black", font_size=16)
        return np.array(image)
