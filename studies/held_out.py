"""Three tasks not used in any tuning. Refer to them as `studies.held_out:Latest-v0`, from the repository's root."""

import gymnasium as gym
import numpy as np

FRAME_SIZE = 36
SHAPES = np.array(
    [
        [[1, 1, 1], [1, 0, 1], [1, 1, 1]],
        [[0, 1, 0], [1, 1, 1], [0, 1, 0]],
        [[1, 0, 1], [0, 1, 0], [1, 0, 1]],
        [[1, 1, 1], [0, 1, 0], [0, 1, 0]],
    ],
    np.uint8,
).repeat(4, axis=1).repeat(4, axis=2)  # fmt: skip
COLOURS = np.array([(230, 60, 60), (60, 200, 90), (70, 110, 240), (230, 210, 60)], np.uint8)


class Quiz(gym.Env):
    """Plays a fixed frame sequence. The action on its last frame, which has a white bar, is the answer."""

    observation_space = gym.spaces.Box(0, 255, (FRAME_SIZE, FRAME_SIZE, 3), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._frames, self._answer = self.generate_frames(self.np_random)
        self._frames[-1, :3], self._time = 255, 0
        return self._frames[0], {}

    def step(self, action):
        self._time += 1
        if self._time < len(self._frames):
            return self._frames[self._time], 0.0, False, False, {}
        success = bool(action == self._answer)
        return self._frames[-1], float(success), True, False, {"is_success": success}


class Latest(Quiz):
    """Two to five shapes flash in 30 steps. Name the latest."""

    def generate_frames(self, rng):
        frames = np.zeros((31, FRAME_SIZE, FRAME_SIZE, 3), np.uint8)
        times = np.sort(rng.choice(30, rng.integers(2, 6), replace=False))
        shapes = rng.integers(4, size=len(times))
        frames[times, 12:24, 12:24] = 255 * SHAPES[shapes, ..., None]
        return frames, shapes[-1]


class Together(Quiz):
    """Each of four shapes is shown beside a colour. After a pause one shape comes again. Name its colour."""

    def generate_frames(self, rng):
        frames = np.zeros((5 + rng.integers(4, 11), FRAME_SIZE, FRAME_SIZE, 3), np.uint8)
        shapes, colours, query_index = rng.permutation(4), rng.permutation(4), rng.integers(4)
        frames[[0, 1, 2, 3, -1], 12:24, 3:15] = 255 * SHAPES[[*shapes, shapes[query_index]], ..., None]
        frames[:4, 12:24, 21:33] = COLOURS[colours, None, None]
        return frames, colours[query_index]


class Beacon(gym.Env):
    """A 2D position is shown once. Five steps later the agent may move, and after 15 more it must be there."""

    observation_space = gym.spaces.Box(-4, 4, (5,), np.float32)  # position, beacon position or zeros, "may move"
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._position, self._beacon, self._time = np.zeros(2), self.np_random.uniform(-1, 1, 2), 0
        return self._get_observation(), {}

    def _get_observation(self):
        return np.array([*self._position, *self._beacon * (self._time == 0), self._time >= 5], np.float32)

    def step(self, action):
        self._position += 0.2 * action * (self._time >= 5)
        self._time += 1
        if self._time < 20:
            return self._get_observation(), 0.0, False, False, {}
        distance = float(np.linalg.norm(self._position - self._beacon))
        return self._get_observation(), 1 - distance, True, False, {"is_success": distance < 0.25}


for task in (Latest, Together, Beacon):
    gym.register(f"{task.__name__}-v0", task)
