"""Reading a `VectorEnv`'s batched results, and accumulating each row's episode score."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ...common.data.frames import BoolArray
from ...common.data.observations import convert_to_numpy
from ...common.errors import InputError
from .meter import NO_SCORES, update_scores

SCORE_KEYS = "is_success", "success", "completed_share"


def convert_column(values: Any, env_count: int, name: str) -> np.ndarray:
    """Convert one value per environment to [env_count]."""
    column = convert_to_numpy(values)
    if column.size != env_count:
        raise InputError(f"The VectorEnv returned {name} of shape {column.shape}; expected ({env_count},).")
    return column.reshape(env_count)


def get_presence(info: Mapping[str, Any], key: str, env_count: int) -> BoolArray:
    """Return the rows that have `info[key]`. Gymnasium marks them in `info["_" + key]`; without that, all have it."""
    if f"_{key}" not in info:
        return np.full(env_count, key in info)
    return convert_column(info[f"_{key}"], env_count, f"info['_{key}']").astype(bool)


class VectorMeter:
    """The return and the reported scores of each row since `clear_rows`."""

    def __init__(self, env_count: int) -> None:
        self.returns, self.scores = np.zeros(env_count), np.full((env_count, len(NO_SCORES)), np.nan)

    def attach(self, layer: Any) -> None:
        """Record each step of `layer`, before the wrappers above it can change the results in place."""
        vars(layer)["step"] = partial(self._step, layer.step)

    def _step(self, step: Callable, actions: Any) -> Any:
        self.record_step(result := step(actions))
        return result

    def clear_rows(self, rows: np.ndarray | slice) -> None:
        self.returns[rows], self.scores[rows] = 0, np.nan

    def record_step(self, result: tuple) -> None:
        _, rewards, terminated, truncated, info = result
        env_count = len(self.returns)
        self.returns += convert_column(rewards, env_count, "rewards")
        if not isinstance(info, Mapping):
            raise InputError(f"A VectorEnv's info must be a dict of arrays, and this one is {info!r:.80}.")
        if not isinstance(final_info := info.get("final_info", {}), Mapping):
            raise InputError(f"info['final_info'] must be a dict of arrays, and this one is {final_info!r:.80}.")
        has_final_info: Any = False
        if "final_info" in info:  # `info` itself is then of the next episode's reset
            has_final_info = get_presence(info, "final_info", env_count) & np.logical_or(
                convert_column(terminated, env_count, "terminations"),
                convert_column(truncated, env_count, "truncations"),
            )
            self._record_scores(final_info, has_final_info)
        self._record_scores(info, np.logical_not(has_final_info))

    def _record_scores(self, info: Mapping[str, Any], is_selected: BoolArray) -> None:
        env_count = len(self.returns)
        for key in (key for key in reversed(SCORE_KEYS) if key in info):  # "is_success" takes precedence
            values = convert_column(info[key], env_count, f"info[{key!r}]").astype(float)  # None becomes NaN
            is_reported = is_selected & get_presence(info, key, env_count) & ~np.isnan(values)
            if key != "completed_share":
                self.scores[is_reported, 0] = values[is_reported] != 0
            elif is_reported.any():
                for extreme in (values[is_reported].min(), values[is_reported].max()):
                    update_scores(NO_SCORES, {key: extreme})  # validates the range
                self.scores[is_reported, 1] = values[is_reported]
