"""FruitMerge: drop fruit into a box. Two of a kind that touch become one of the next size.

The physics is pymunk's. The game ends when the pile reaches the brim.

**Action.** The column to drop into. One step is one drop, with all the falling and rolling that
follows. The agent has nothing to decide meanwhile, and fifty idle steps between a choice and its
reward would only make the two harder to connect.

**Observation.** The box holds any number of fruit in any order, and a network needs a fixed list.
So we describe what a dropped fruit would meet. For each column: the height at which it would land,
whether on its own kind, and whether on a smaller kind, which it would bury. Then comes the kind of
fruit in hand, as a 1 among 0s. What lies deeper in the pile stays hidden.

**Reward.** 1 for each merge. The usual score pays far more for big fruit, but those are rare and
owe much to luck, so they would drown the signal. Merging often is what keeps the game going.
"""

from __future__ import annotations

import math
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image, ImageDraw

try:
    import pymunk
except ModuleNotFoundError as error:
    raise ImportError("FruitMerge needs pymunk. Run: pip install pymunk") from error

WIDTH, BRIM, COLUMNS = 8.0, 6.0, 6
RADII = [0.45, 0.55, 0.67, 0.8, 0.95, 1.1, 1.3]  # two of the largest vanish
COLOURS = ["crimson", "purple", "orange", "yellowgreen", "gold", "hotpink", "seagreen"]
DROPPED_KINDS = 4  # only the smallest kinds are handed out
TICK, TICKS = 1 / 30, 30  # seconds in one step of the physics, and such steps after a drop


class FruitMerge(gym.Env[np.ndarray, np.int64]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 3}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = gym.spaces.Discrete(COLUMNS)
        self.observation_space = gym.spaces.Box(0, 1, (3 * COLUMNS + DROPPED_KINDS,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.space = pymunk.Space()  # a new one: a used one remembers contacts, and would differ
        self.space.gravity, self.space.damping = (0, -20), 0.2
        corners = [(-2, 5 * BRIM), (-2, -2), (WIDTH + 2, -2), (WIDTH + 2, 5 * BRIM)]
        for i in range(3):  # thick walls, so that nothing is squeezed through
            wall = pymunk.Segment(self.space.static_body, corners[i], corners[i + 1], 2)
            wall.friction = 1.0
            self.space.add(wall)
        self.kinds: dict[pymunk.Body, int] = {}
        self.touching: list[tuple[pymunk.Body, pymunk.Body]] = []
        for kind in range(1, len(RADII) + 1):  # the walls have collision type 0
            self.space.on_collision(kind, kind, begin=note_contact, data=self.touching)
        self.in_hand = int(self.np_random.integers(DROPPED_KINDS))
        return self.observe(), {}

    def add_fruit(self, kind: int, place: tuple[float, float]) -> None:
        body = pymunk.Body(RADII[kind] ** 2, math.inf)  # it cannot spin, so it comes to rest
        body.position, self.kinds[body] = place, kind
        shape = pymunk.Circle(body, RADII[kind])
        shape.friction, shape.collision_type = 0.5, kind + 1
        self.space.add(body, shape)

    def merge(self) -> int:
        """Merge the pairs that have met, and count them."""
        merges = 0
        for one, other in self.touching:
            if one in self.kinds and other in self.kinds:  # either may have just merged elsewhere
                kind, _ = self.kinds.pop(one), self.kinds.pop(other)
                self.space.remove(one, *one.shapes, other, *other.shapes)
                if kind + 1 < len(RADII):
                    self.add_fruit(kind + 1, (one.position + other.position) / 2)
                merges += 1
        self.touching.clear()
        return merges

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, Any]:
        x, y, _ = self.landings[action]
        wobble = self.np_random.uniform(-0.02, 0.02)  # or fruit would balance in perfect towers
        self.add_fruit(self.in_hand, (x + wobble, y))
        merges = 0
        for _ in range(TICKS):
            self.space.step(TICK)
            merges += self.merge()
        self.in_hand = int(self.np_random.integers(DROPPED_KINDS))
        overflowed = any(body.position.y + RADII[kind] > BRIM for body, kind in self.kinds.items())
        return self.observe(), float(merges), overflowed, False, {}

    def observe(self) -> np.ndarray:
        radius, fruit = RADII[self.in_hand], [(*b.position, k) for b, k in self.kinds.items()]
        self.landings = []  # for each column: x, y, and the kind met there, or None for the floor
        for column in range(COLUMNS):
            x = radius + (WIDTH - 2 * radius) * column / (COLUMNS - 1)
            stops: list[tuple[float, float, int | None]] = [(x, radius, None)]
            for its_x, its_y, kind in fruit:
                if (squared := (radius + RADII[kind]) ** 2 - (x - its_x) ** 2) > 0:
                    stops.append((x, its_y + math.sqrt(squared), kind))
            self.landings.append(max(stops, key=lambda stop: stop[1]))
        heights = [min(y / BRIM, 1) for _, y, _ in self.landings]
        same = [kind == self.in_hand for _, _, kind in self.landings]
        smaller = [kind is not None and kind < self.in_hand for _, _, kind in self.landings]
        in_hand = [kind == self.in_hand for kind in range(DROPPED_KINDS)]
        return np.array([*heights, *same, *smaller, *in_hand], np.float32)

    def scripted_action(self) -> int:
        """Drop onto the same kind if there is one, and otherwise where the pile is lowest."""
        badness = [(kind != self.in_hand, y) for _, y, kind in self.landings]
        return badness.index(min(badness))

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        image = Image.new("RGB", (int(36 * WIDTH), int(36 * (BRIM + 2))), "cornsilk")
        pen, fruit = ImageDraw.Draw(image), [(*b.position, k) for b, k in self.kinds.items()]
        pen.line([0, 72, image.width, 72], "grey")
        for x, y, kind in [*fruit, (WIDTH / 2, BRIM + 1, self.in_hand)]:
            pen.circle([36 * x, image.height - 36 * y], 36 * RADII[kind], COLOURS[kind], "black")
        return np.array(image)


def note_contact(contact: pymunk.Arbiter, space: pymunk.Space, touching: list[Any]) -> None:
    """Only take a note, since bodies cannot be removed in the middle of a step of the physics."""
    touching.append(contact.bodies)
