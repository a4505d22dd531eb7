"""Environments with real-world edge cases. Use `--task edge_case_envs:NAME-v0` with this directory on sys.path."""

import ctypes
import fcntl
import multiprocessing
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

PIXEL_OFFSET = int(np.random.randint(200))  # sampled at import time


def register_env(env_class):
    gym.register(f"{env_class.__name__}-v0", env_class)
    return env_class


@register_env
class Lamp(gym.Env):
    """Rewards the action that equals `lit` on the last of `length` steps."""

    observation_space, action_space = gym.spaces.Box(0, 255, (6, 6), np.uint8), gym.spaces.Discrete(2)

    def __init__(self, length=3):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.lit = 0, self.sample_state()
        return self.frame(), {}

    def sample_state(self):
        return int(self.np_random.integers(2))

    def frame(self):
        return np.full((6, 6), 255 * self.lit, np.uint8)

    def step(self, action):
        self.time += 1
        terminated, is_correct = self.time == self.length, bool(action == self.lit)
        return (
            self.frame(),
            float(terminated and is_correct),
            terminated,
            False,
            {"is_success": is_correct} if terminated else {},
        )


@register_env
class HangingEnv(Lamp):
    """On `host`, `step` hangs forever after `after` steps."""

    def __init__(self, host, after):
        self.length, self.remaining_steps = 3, after if os.uname().nodename == host else -1

    def step(self, action):
        while self.remaining_steps == 0:
            time.sleep(0.1)
        self.remaining_steps -= 1
        return super().step(action)


@register_env
class Dial(Lamp):
    action_space = gym.spaces.Box(0, 1, ())

    def step(self, action):
        return super().step(action.round())


@register_env
class Lottery(Lamp):
    """Regardless of actions, 80% of episodes succeed at step 1 and the others are truncated at step 150."""

    def sample_state(self):
        return int(self.np_random.random() < 0.8)

    def step(self, action):
        self.time += 1
        return self.frame(), float(self.lit), bool(self.lit), self.time == 150, {"is_success": bool(self.lit)}


@register_env
class Reporting(Lamp):
    """Step i returns `infos[i]`, with the string "none" converted to None."""

    def __init__(self, infos):
        self.infos = [{key: None if value == "none" else value for key, value in info.items()} for info in infos]

    def step(self, action):
        self.time += 1
        return self.frame(), 0.0, self.time == len(self.infos), False, self.infos[self.time - 1]


@register_env
class GlobalRngEnv(Lamp):
    """Samples from the global RNGs of random, NumPy and torch without seeding them."""

    def __init__(self):
        import torch

        self.length, self.torch, self.bias = 3, torch, random.random()

    def step(self, action):
        frame, _, *rest = super().step(action)
        return (
            frame // 5 + PIXEL_OFFSET,
            self.bias + random.random() + np.random.random() + self.torch.rand(()).item(),
            *rest,
        )


@register_env
class InstanceLimitedEnv(Lamp):
    """At most `max_instances` instances can be open at once, enforced by lock files in `directory`."""

    def __init__(self, directory, max_instances):
        self.length = 3
        for lock_index in range(max_instances):
            self.lock_file = open(Path(directory, f"seat-{lock_index}"), "w")  # noqa: SIM115
            try:
                return fcntl.flock(self.lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
        raise RuntimeError("no seat is free")

    def close(self):
        self.lock_file.close()


def _deadlock():
    """Deadlock in native code: PyDLL holds the GIL, and pthread_mutex_lock is not interrupted by signals."""
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


FAULTS = {
    "raise": lambda: 1 / 0,
    "exit": lambda: sys.exit(3),
    "full disk": lambda: Path("/dev/full").write_text("log"),
    "crash": lambda: os._exit(70),
    "sleep": lambda: time.sleep(1e6),
    "native": _deadlock,
}


@register_env
class Faulty(Lamp):
    """If `directory` has the file `fault_enabled`, a step writes `fault_pid` and has that `fault`."""

    def __init__(self, directory, fault, where="training", once=False):
        self.length, self.directory, self.fault, self.where, self.once = 3, Path(directory), FAULTS[fault], where, once

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.phase = "probe" if seed == 0 else "training" if seed < 2**31 else "evaluation"
        return super().reset(seed=seed)

    def step(self, action):
        if self.phase == self.where and self.time == 1 and (self.directory / "fault_enabled").exists():
            (self.directory / "fault_pid").write_text(str(os.getpid()))
            if self.once:
                (self.directory / "fault_enabled").unlink()
            self.fault()
        return super().step(action)


@register_env
class Remote(Lamp):
    """Each step calls a simulator subprocess, which SIGINT terminates. Also forks an idle child process."""

    def __init__(self):
        self.length = 3
        self.simulator = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.idle_process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        self.idle_process.start()

    def step(self, action):
        self.simulator.stdin.write(b"!")
        if not self.simulator.stdout.read(1):
            raise EOFError("the simulator has gone")
        return super().step(action)

    def close(self):
        self.idle_process.terminate()
        self.idle_process.join()
        self.simulator.communicate(b"bye")


@register_env
class OldStep(Lamp):
    def step(self, action):
        frame, reward, done, _, info = super().step(action)
        return frame, reward, done, info


@register_env
class OldReset(Lamp):
    def reset(self, **options):
        return super().reset(**options)[0][:2]  # two rows, which would unpack


@register_env
class OldSeeding(Lamp):
    def reset(self):
        return super().reset()[0]


@register_env
class UnpackErrorEnv(Lamp):
    def step(self, action):
        _, _ = super().step(action)
