"""Snake: eat apples and grow, without running into a wall or into yourself.

**Action.** 0 turns left, 1 goes straight on and 2 turns right, as the snake sees it. With north,
south, east and west, one action in four would be to turn back and die.

**Observation.** Whether each of the three moves is blocked, and how far the apple lies ahead and to
the right. Five numbers are quick to learn from, but they hide the body, so the snake can coil
itself into a trap. With `pixels` it sees the whole board, as a 17x17 picture in two layers of 0 and
1: what is in the way, and the apple. The picture is centred on the head, and turned so that ahead
is up. "A wall just ahead" is then always the same dot. On a fixed board a plain network would have
to learn it afresh for each square and each heading.

**Reward.** 1 for an apple, and nothing else. It is tempting to fine a death. But a short snake can
chase its own tail for ever, and a fine makes that look better than hunting, until it has learned
what an apple is. Dying already costs it all later apples.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image, ImageDraw

SIDE = 8  # squares across the board
HEADINGS = [(-1, 0), (0, 1), (1, 0), (0, -1)]  # clockwise from up, as (row, column)
SQUARES = [(row, column) for row in range(SIDE) for column in range(SIDE)]


class Snake(gym.Env[np.ndarray, np.int64]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, pixels: bool = False, render_mode: str | None = None) -> None:
        self.pixels, self.render_mode = pixels, render_mode
        self.action_space = gym.spaces.Discrete(3)
        picture = gym.spaces.Box(0, 1, (2 * SIDE + 1, 2 * SIDE + 1, 2))
        self.observation_space = picture if pixels else gym.spaces.Box(-2, 2, (5,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.body = deque((SIDE // 2 + i, SIDE // 2) for i in range(3))  # the head comes first
        self.heading = 0
        self.place_apple()
        return self.observe(), {}

    def place_apple(self) -> None:
        free = [square for square in SQUARES if square not in self.body]
        self.apple = free[self.np_random.integers(len(free))]

    def square_after(self, action: int) -> tuple[int, int]:
        (row, column), (down, across) = self.body[0], HEADINGS[(self.heading + action - 1) % 4]
        return row + down, column + across

    def blocked(self, action: int) -> bool:
        row, column = square = self.square_after(action)
        return not (0 <= row < SIDE and 0 <= column < SIDE) or square in self.body

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, Any]:
        if self.blocked(int(action)):
            return self.observe(), 0.0, True, False, {}
        self.body.appendleft(self.square_after(int(action)))
        self.heading = (self.heading + int(action) - 1) % 4
        ate, board_full = self.body[0] == self.apple, False
        if not ate:
            self.body.pop()
        elif not (board_full := len(self.body) == len(SQUARES)):
            self.place_apple()
        return self.observe(), float(ate), board_full, False, {}

    def observe(self) -> np.ndarray:
        row, column = self.body[0]
        if not self.pixels:
            ahead, right = row - self.apple[0], self.apple[1] - column
            for _ in range(self.heading):
                ahead, right = right, -ahead
            return np.array([*map(self.blocked, range(3)), ahead / 4, right / 4], np.float32)
        picture = np.zeros((2 * SIDE + 1, 2 * SIDE + 1, 2), np.float32)
        walled = picture[SIDE - 1 - row :, SIDE - 1 - column :][: SIDE + 2, : SIDE + 2]
        walled[..., 0], board = 1, walled[1:-1, 1:-1]
        board[..., 0], board[*self.apple, 1] = 0, 1
        for square in self.body:
            board[*square, 0] = 1
        return np.rot90(picture, self.heading).copy()

    def scripted_action(self) -> int:
        """Of the moves that do not kill at once, take the one that ends nearest to the apple."""

        def badness(action: int) -> tuple[bool, int]:
            row, column = self.square_after(action)
            return self.blocked(action), abs(row - self.apple[0]) + abs(column - self.apple[1])

        return min([1, 0, 2], key=badness)

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        image = Image.new("RGB", (32 * SIDE, 32 * SIDE), "honeydew")
        pen = ImageDraw.Draw(image)
        apple, *body = ((32 * c + 16, 32 * r + 16) for r, c in [self.apple, *self.body])
        pen.circle(apple, 11, "crimson")
        pen.line(body, "seagreen", width=20, joint="curve")
        pen.circle(body[0], 13, "darkgreen")
        return np.array(image)
