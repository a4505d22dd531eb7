"""EnvPool's tasks, by the name `envpool:ID` or from a user's function."""

import warnings
from typing import Any

from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from ...common.errors import InputError, make_unknown_name_error
from ...common.plugins import load_module
from ..stepping.meter import iterate_layers
from .by_id import require_package, require_whole_scores

PREFIX = "envpool:"


def make_envpool(name: str, seed: int, env_count: int, /, **options: Any) -> Any:
    require_package(name, "envpool", "envpool")
    envpool, env_id = load_module("envpool"), name.removeprefix(PREFIX)
    if env_id not in envpool.list_all_envs():
        raise make_unknown_name_error("EnvPool task", env_id, envpool.list_all_envs())
    return envpool.make_gymnasium(env_id, num_envs=env_count, **{"seed": seed} | options)


def make_seedable(env: VectorEnv) -> VectorEnv:
    """If the innermost layer of `env` is an EnvPool, replace it by a `SeedableEnvPool`."""
    layers = list(iterate_layers(env))
    if not hasattr(layers[-1], "all_env_ids"):  # its classes are generated, and have no common base of their own
        return env
    seedable_env = SeedableEnvPool(layers[-1])
    if len(layers) == 1:
        return seedable_env
    layers[-2].env = seedable_env
    return env


class SeedableEnvPool(VectorEnv):
    """EnvPool takes its seed only at creation, so `reset(seed=...)` creates it again."""

    def __init__(self, pool: Any) -> None:
        require_whole_scores(pool.config)
        if pool.is_async or pool.config["max_num_players"] > 1:
            raise InputError("EnvPool's batch_size and max_num_players change the rows of a step. Leave them out.")
        self._pool, self._is_unused = pool, True
        self.num_envs, self.metadata = pool.num_envs, dict(pool.metadata)
        with warnings.catch_warnings(action="ignore"):  # about float64 bounds of a float32 space
            self.single_observation_space, self.single_action_space = pool.observation_space, pool.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        spec = self._pool.spec
        if seed is not None and not (self._is_unused and spec.config.seed == seed):
            self._pool.close()
            self._pool = type(self._pool)(type(spec)(spec.config._replace(seed=seed, env_seed=[])))
        self._is_unused = False
        with warnings.catch_warnings(action="ignore"):
            return self._pool.reset(options=options)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self._pool.step(actions)

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()
        del self._pool  # its threads and simulators end only with the object
