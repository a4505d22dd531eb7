"""The actor's core: converts a `RolloutRequest` into a segment, without network I/O."""

from collections.abc import Callable

import numpy as np
import torch

from ..agent.policy import Policy
from ..common.compute.tensors import load_weights
from ..common.config import Config
from ..common.data.arrays import deserialise_arrays
from ..common.data.episodes import Episodes
from ..common.data.frames import find_distinct
from ..common.data.segment import NO_FRAMES, Segment, merge_segments
from ..common.randomness import IsolatedRngState
from ..common.wire.messages import RolloutRequest, Setup
from ..rollout.driver import Driver
from .stagger import Stagger


class Collector:
    """Serves one attempt of one run. Episodes continue across requests."""

    def __init__(self, setup: Setup) -> None:
        self.setup, config = setup, Config.model_validate_json(setup.config)
        self._policy = Policy(config, setup.spaces).requires_grad_(False)
        self._task_collectors = [
            _TaskCollector(self._policy, config.replace_task(task), task_index)
            for task_index, task in enumerate(config.task.list_tasks())
        ]
        # Indexed by seed. A batch's seeds are consecutive, so it has each task in proportion to its weight.
        self._task_indices = np.array(config.task.allocate_tasks(config.batch.env_count))
        self._rng_state = IsolatedRngState()

    def collect(self, request: RolloutRequest, check_cancelled: Callable[[], None] = lambda: None) -> Segment:
        """`check_cancelled` is called before each step. After any exception the collector can only be closed."""
        if request.weights is not None:
            load_weights(self._policy, deserialise_arrays(request.weights))
        task_indices = self._task_indices[request.seeds % len(self._task_indices)]
        with self._rng_state:
            segments = [
                collector.collect(seeds, check_cancelled)
                for task_index, collector in enumerate(self._task_collectors)
                if (seeds := request.seeds[task_indices == task_index].tolist())
            ]
        return segments[0] if len(segments) == 1 else merge_segments(segments)[0]

    def close(self) -> None:
        for collector in self._task_collectors:
            collector.close()


class _TaskCollector:
    def __init__(self, policy: Policy, config: Config, task_index: int) -> None:
        self._policy, self._config, self._task_index = policy, config, task_index
        self._driver = Driver(policy, config, None)
        self._seeds: list[int] = []

    def collect(self, seeds: list[int], check_cancelled: Callable[[], None]) -> Segment:
        self._ensure_envs(seeds)
        env_indices = np.arange(len(seeds))
        self._driver.agent.invalidate_embeddings()
        # Staggered environments skip a sequence number, as if a segment had been lost.
        self._sequence_numbers[self._stagger.advance(env_indices, check_cancelled)] += 1
        return self._collect_segment(env_indices, check_cancelled)

    def _get_running_totals(self, env_indices: np.ndarray) -> np.ndarray:
        """As `Segment.step_totals`, but cumulative, and without the rewards of ended episodes and the step count."""
        pool = self._driver.pool
        totals = np.pad(pool.info_totals[env_indices], ((0, 0), (0, 0), (1, 0)))
        totals[:, 0, 0] = pool.get_running_returns()[env_indices]
        return totals

    def _collect_segment(self, env_indices: np.ndarray, check_cancelled: Callable[[], None]) -> Segment:
        driver, step_count = self._driver, self._config.batch.steps
        frozen_cache = self._policy.encoder.frozen_cache
        frozen_cache.take_new_entries()  # those of staggering steps
        driver.table.reserve(2 * len(env_indices) * step_count)  # one frame per step, and one per reset
        state, starts_episode = driver.agent.get_state(env_indices), driver.pool.lengths[env_indices] == 0
        default_masks = np.ones((len(env_indices), sum(self._policy.spaces.discrete_action_sizes)), bool)
        rows, episodes = [], [Episodes.create_empty(self._config.slots)]
        initial_totals = self._get_running_totals(env_indices)
        for _ in range(step_count):
            check_cancelled()
            masks, decision, step_result, ended_episodes = driver.step(env_indices)
            rows.append(
                {
                    "observations": decision.frames,
                    "masks": default_masks if masks is None else masks,
                    "outputs": decision.output.outputs.numpy(),
                    "actions": decision.actions,
                    "writes": decision.writes,
                    "rewards": step_result.rewards.astype(np.float32),
                    "terminated": step_result.terminated,
                    "truncated": step_result.truncated,
                    "valid": step_result.valid,
                    "next_observations": step_result.observations,
                }
            )
            if self._policy.heads.is_wide:  # a whole segment's outputs would not fit in the CPU cache
                outputs = rows[-1].pop("outputs")
                rows[-1]["log_probs"] = self._compute_log_probs(outputs, masks, decision.actions, decision.writes)
            if ended_episodes:
                episodes.append(ended_episodes)
                self._stagger.record_lengths(
                    done_indices := env_indices[step_result.terminated | step_result.truncated]
                )
                driver.reset(done_indices)

        arrays = {name: np.stack([row[name] for row in rows], axis=1) for name in rows[0]}
        if "outputs" in arrays:
            outputs = arrays.pop("outputs")
            arrays["log_probs"] = self._compute_log_probs(outputs, arrays["masks"], arrays["actions"], arrays["writes"])
        segment = Segment(
            NO_FRAMES,
            sequence_numbers=self._sequence_numbers[env_indices],
            episodes=Episodes.concatenate(episodes),
            state=state,
            starts_episode=starts_episode,
            frozen_outputs=frozen_cache.take_new_entries(),
            task_indices=np.full(len(env_indices), self._task_index),
            step_totals=self._get_running_totals(env_indices) - initial_totals,
            **arrays,
        )
        np.add.at(segment.step_totals[:, 0, 0], segment.episode_rows, segment.episodes.returns)
        segment.step_totals[:, 1, 0] = segment.valid.sum(1)
        self._sequence_numbers[env_indices] += 1
        frame_indices, index_map = find_distinct(segment.indices, len(driver.table))
        frames = driver.table.release_frames(frame_indices, driver.pool.observations, driver.agent.slot_frame_indices)
        return segment.renumber_frames(frames, index_map)

    @torch.inference_mode()
    def _compute_log_probs(
        self, outputs: np.ndarray, masks: np.ndarray | None, actions: np.ndarray, writes: np.ndarray
    ) -> np.ndarray:
        """The result has `writes.shape`, which is a prefix of the other arguments' shapes."""

        def flatten_rows(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).flatten(0, writes.ndim - 1)

        mask_rows = None if masks is None else flatten_rows(masks)
        evaluation = self._policy.heads.evaluate_actions(
            flatten_rows(outputs), mask_rows, flatten_rows(actions), flatten_rows(writes)
        )
        return evaluation.log_probs.numpy().reshape(writes.shape)

    def _ensure_envs(self, seeds: list[int]) -> None:
        """Ensure one environment per seed. Environments beyond `len(seeds)` keep their state."""
        if seeds[:1] != self._seeds[:1]:
            self.close()
            rng = np.random.default_rng([self._config.run.seed, seeds[0]])
            self._driver = Driver(self._policy, self._config, rng)
            self._stagger = Stagger(self._driver, self._config)
            self._seeds, self._sequence_numbers = [], np.zeros(0, np.int64)
        if new_seeds := seeds[len(self._seeds) :]:
            self._driver.add_envs(new_seeds, "On this machine the task")
            self._stagger.add_envs(new_seeds)
            self._seeds, self._sequence_numbers = seeds, np.append(self._sequence_numbers, np.array(new_seeds) << 32)

    def close(self) -> None:
        self._driver.close()
