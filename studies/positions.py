"""A wrapper for MuJoCo robots. Its name from the repository's root is `studies.positions:PositionsOnly`."""

import gymnasium as gym


class PositionsOnly(gym.ObservationWrapper):
    """Keeps the joint positions, which come first in an observation, and hides the velocities."""

    def __init__(self, env):
        super().__init__(env)
        space, self._count = env.observation_space, env.unwrapped.observation_structure["qpos"]
        self.observation_space = gym.spaces.Box(space.low[: self._count], space.high[: self._count], dtype=space.dtype)

    def observation(self, observation):
        return observation[: self._count]
