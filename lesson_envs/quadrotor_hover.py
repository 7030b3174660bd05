"""QuadrotorHover: fly a drone with four rotors to a point, and hold it there.

The physics is MuJoCo's. The drone starts off target, tilted and drifting. It can move sideways
only by tilting first, and left alone it flies away within a second or two.

**Action.** Each rotor's thrust, from -1 to 1, where 0 just carries its share of the weight. So an
untrained network, whose outputs are near 0, nearly hovers. Climbing needs all four to move
together, and steering needs tiny differences between them. With `common_thrust` the two jobs get
separate controls: one thrust for all, then four gentler corrections.

**Observation.** The way to the target, the way up, the velocity and the rate of turn, three numbers
each, and all *as the drone sees them*. The right thrusts are then the same whichever way it faces.
"Up" stands in for angles, which would jump from 180 to -180 degrees.

**Reward.** 1 at the target, fading with distance and with spin. It is never negative, so crashing
is never a way to cut losses. The episode ends if the drone turns over or strays too far.
"""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image, ImageDraw

try:
    import mujoco
except ModuleNotFoundError as error:
    raise ImportError(
        'QuadrotorHover needs MuJoCo. Run: pip install "gymnasium[mujoco]"'
    ) from error

# The rotors are in front, left, behind and right. Each also twists the body, and they take turns
# in direction so that the twists cancel. The target is the origin.
DRONE = """
<mujoco>
  <option timestep="0.01"/>
  <worldbody><body>
    <freejoint/>
    <inertial pos="0 0 0" mass="1" diaginertia="0.02 0.02 0.04"/>
    <site name="0" pos="0.2 0 0"/> <site name="1" pos="0 0.2 0"/>
    <site name="2" pos="-0.2 0 0"/> <site name="3" pos="0 -0.2 0"/>
  </body></worldbody>
  <actuator>
    <motor site="0" gear="0 0 1 0 0 0.05"/> <motor site="1" gear="0 0 1 0 0 -0.05"/>
    <motor site="2" gear="0 0 1 0 0 0.05"/> <motor site="3" gear="0 0 1 0 0 -0.05"/>
  </actuator>
</mujoco>
"""
HOVER = 9.81 / 4  # newtons from each rotor
POWER, CORRECTION = 0.4, 0.15  # the share of HOVER that a full action, or a full correction, adds
TICKS = 4  # steps of the physics in one of the agent's
LIMIT = 2.0  # metres from the target


class QuadrotorHover(gym.Env[np.ndarray, np.ndarray]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012

    def __init__(self, common_thrust: bool = False, render_mode: str | None = None) -> None:
        self.common_thrust, self.render_mode = common_thrust, render_mode
        self.model = mujoco.MjModel.from_xml_string(DRONE)
        self.data = mujoco.MjData(self.model)
        self.action_space = gym.spaces.Box(-1, 1, (5 if common_thrust else 4,))
        self.observation_space = gym.spaces.Box(-10, 10, (12,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:3] = self.np_random.uniform(-0.6, 0.6, 3)
        mujoco.mju_quatIntegrate(self.data.qpos[3:], self.np_random.uniform(-0.3, 0.3, 3), 1)
        self.data.qvel[:] = self.np_random.uniform(-0.3, 0.3, 6)
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Any]:
        action = np.clip(action, -1, 1)
        extra = (
            POWER * action[0] + CORRECTION * action[1:] if self.common_thrust else POWER * action
        )
        self.data.ctrl[:] = HOVER * (1 + extra)
        mujoco.mj_step(self.model, self.data, TICKS)
        observation = self.observe()
        distance, _, _, spin = np.linalg.norm(observation.reshape(4, 3), axis=1).tolist()
        lost = bool(distance > LIMIT or observation[5] < 0)  # [5] is how far "up" is above it
        return observation, float(np.exp(-distance - 0.2 * spin)), lost, False, {}

    def observe(self) -> np.ndarray:
        mujoco.mj_kinematics(self.model, self.data)  # a step leaves xmat one tick out of date
        axes = self.data.xmat[1].reshape(3, 3)  # its columns are the drone's forward, left and up
        to_target, velocity = -self.data.qpos[:3] @ axes, self.data.qvel[:3] @ axes
        turning = self.data.qvel[3:] / 2  # MuJoCo gives this in the drone's own axes already
        return np.concatenate([to_target, axes[2], velocity, turning], dtype=np.float32).clip(
            -10, 10
        )

    def scripted_action(self) -> np.ndarray:
        """Pick the acceleration that a damped spring would give, and lean the drone into it."""
        to_target, up, velocity, turning = self.observe().reshape(4, 3)
        forward, left, lift = up + (4 * to_target - 3 * velocity) / 9.81  # in units of its weight
        roll, pitch, yaw = np.array([-left, forward, 0]) - 0.5 * turning
        steer = np.array([-pitch + yaw, roll - yaw, pitch + yaw, -roll - yaw])
        if self.common_thrust:
            return np.append((lift - 1) / POWER, steer / CORRECTION).clip(-1, 1).astype(np.float32)
        return ((lift - 1 + steer) / POWER).clip(-1, 1).astype(np.float32)

    def render(self) -> Any:
        """Sketch it from the side and a little above. MuJoCo's own pictures would need OpenGL."""
        if self.render_mode is None:
            return None
        image = Image.new("RGB", (320, 320), "aliceblue")
        pen, camera = ImageDraw.Draw(image), np.array([[130, 0], [50, -45], [0, -130]])
        pen.circle([160, 160], 5, "crimson")
        centre = (160 + self.data.qpos[:3] @ camera).tolist()
        for x, y in 160 + self.data.site_xpos @ camera:
            pen.line([*centre, x, y], "black", width=3)
            pen.ellipse([x - 11, y - 7, x + 11, y - 1], "steelblue")
        return np.array(image)
