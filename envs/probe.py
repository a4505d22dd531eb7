"""Probing a task with random actions, to detect errors before any process starts."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice, pairwise, product
from typing import NamedTuple

import numpy as np

from ..common.config import Config, TaskSection
from ..common.data.spaces import MIN_LONG_VECTOR, Spaces
from ..common.errors import InputError
from ..common.randomness import IsolatedRngState
from .requirements import require_trainable
from .stepping.factory import make_pool
from .stepping.pool import Pool, StepResult

PROBE_STEPS, EXTENDED_PROBE_STEPS = 32, 256  # extended if most frames of the first probe were distinct


class ProbeResult(NamedTuple):
    spaces: Spaces
    distinct_share: float  # of the later frames; an upper bound for a batch, unless a trained agent explores further
    image_share: float  # the same fraction for image and long-vector components, weighted by bytes

    @property
    def frames_repeat(self) -> bool:
        return self.distinct_share <= 0.5


def probe_task(config: Config, is_new_run: bool = False) -> ProbeResult:
    """Take random steps in the first task, and instantiate the others and each evaluation variant."""
    result = _run_probe(config, is_new_run)
    for subject, task in islice(_iterate_tasks(config), 1, None):
        pool = make_pool(config.replace_task(task), result.spaces, checks_mask_order=is_new_run)
        with IsolatedRngState(), closing(pool):
            try:
                pool.add_envs([0])
            except InputError as error:
                raise InputError(f"{subject}: {error}") from None
            require_spaces(pool.spaces, result.spaces, subject)
    return result


def _iterate_tasks(config: Config) -> Iterator[tuple[str, TaskSection]]:
    """Yield every task that a run creates, with the settings that define it."""
    variants = {"": {}} | (config.eval.variants if config.eval.every else {})
    for stage, (variant, options) in product(range(len(config.task.curriculum) or 1), variants.items()):
        section = config.task.select_stage(stage).override_options(options)
        for label, task in zip(section.mixture_labels or [""], section.list_tasks(), strict=True):
            parts = (
                config.task.curriculum and f"task.curriculum, stage {stage}",
                label and f"task.mixture, {label!r}",
                options and f"eval.variants.{variant}",
            )
            yield ", ".join(map(str, filter(None, parts))), task


def require_spaces(actual: Spaces, expected: Spaces, subject: str) -> None:
    actual = actual.align_to(expected)
    for leaves, expected_leaves in ((actual.observation, expected.observation), (actual.action, expected.action)):
        names, expected_names = [leaf.name for leaf in leaves], [leaf.name for leaf in expected_leaves]
        if any(name in expected_names and expected_names.index(name) != index for index, name in enumerate(names)):
            raise InputError(f"{subject} has the entries {names}, but the policy expects {expected_names}.")
    if not actual.is_compatible_with(expected):
        raise InputError(
            f"{subject} has {actual}, but the policy expects {expected}. "
            "Use the same environment, and options that preserve these spaces."
        )


def _run_probe(config: Config, is_new_run: bool) -> ProbeResult:
    rng = np.random.default_rng(0)
    with IsolatedRngState(), closing(make_pool(config, checks_mask_order=is_new_run)) as pool:
        pool.add_envs([0])
        if is_new_run:
            require_trainable(pool.first_env, pool.spaces, config.task)
        result = _measure_distinct_shares(pool, PROBE_STEPS, rng)
        if not result.frames_repeat:
            _measure_distinct_shares(pool, EXTENDED_PROBE_STEPS // 2 - PROBE_STEPS, rng)
            result = _measure_distinct_shares(pool, EXTENDED_PROBE_STEPS // 2, rng)
        return result


def _measure_distinct_shares(pool: Pool, step_count: int, rng: np.random.Generator) -> ProbeResult:
    """Take `step_count` random steps and return the fractions of frames and of image bytes that are new."""
    spaces, env_index = pool.spaces, np.array([0])

    def get_table_sizes() -> np.ndarray:
        image_tables = [
            table
            for table, component in zip(pool.table.tables, spaces.components, strict=True)
            if component.kind == "image" or (component.kind == "numbers" and component.shape[0] >= MIN_LONG_VECTOR)
        ]
        return np.array([len(pool.table), sum(len(table.values) * table.values[0].nbytes for table in image_tables)])

    initial_sizes = get_table_sizes()
    for _ in range(step_count):
        if step_randomly(pool, rng).episode_scores:
            pool.reset(env_index)
    shares = ((get_table_sizes() - initial_sizes) / step_count / (1, spaces.frame_bytes)).clip(max=1)
    return ProbeResult(spaces, *shares.tolist())


def step_randomly(pool: Pool, rng: np.random.Generator) -> StepResult:
    """Step the pool's first environment with a random action that its mask allows."""
    env_index, offsets = np.array([0]), np.cumsum([0, *pool.spaces.discrete_action_sizes])
    masks = pool.get_masks(env_index)
    random_scores = rng.random(offsets[-1]) + (0 if masks is None else masks[0])
    discrete_actions = [random_scores[start:end].argmax() for start, end in pairwise(offsets)]
    return pool.step(
        env_index, np.array([[*discrete_actions, *rng.uniform(-1, 1, pool.spaces.continuous_action_size)]])
    )
