"""PPO, decoupled for policy lag: the learner's core, without network or file I/O."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..agent import plugins
from ..agent.core import AuxiliaryTargets, Novelty
from ..agent.heads import ActionEvaluation
from ..agent.losses.interfaces import LossBatch
from ..agent.policy import EPISODE_STEP, Policy
from ..common.compute.inputs import DeviceInputs, HostInputs
from ..common.compute.optimizer import Adam
from ..common.compute.precision import enable_bfloat16
from ..common.compute.tensors import get_module_arrays, load_weights, seed_torch, take_rows
from ..common.config import Config
from ..common.config.plugin_spec import PluginSpec
from ..common.config.schedules import get_peak_value, get_scheduled_value
from ..common.data.arrays import Arrays, add_prefix, select_by_prefix
from ..common.data.cells import Cells
from ..common.data.segment import Segment
from ..common.data.spaces import Spaces
from ..common.errors import RunError
from ..common.metrics import nest_metrics
from . import first_visits, objectives
from .advantage_statistics import AdvantageStatistics
from .batch_view import BatchView
from .reward_counter import RewardCounter
from .runners import Results, make_runner
from .step_scale import StepScale

MAX_LOG_RATIO = 10
BOUNDS_WEIGHT = 0.1
ENTROPIES = "action_entropy", "continuous_entropy", "push_entropy"
WEIGHT_PREFIX = "loss_weight."  # before the name of an auxiliary loss, in the inputs and in the metrics
WIDE_CHUNK_ROWS = 128  # whose logits for thousands of actions stay in the CPU cache
MIN_RELATIVE_STD = 0.03  # of the advantages, in the value's units, as a divisor of the value loss
# With sparse rewards the advantages are mostly noise, and only the value learns from the steps between two rewards.
SPARSE_LAMBDA_EXPONENT, SPARSE_ENTROPY_FACTOR, SPARSE_VALUE_FACTOR = 3, 0.5, 6
MIN_WEIGHT = 1e-4  # a loss or bonus whose weight has decayed below this is skipped


class PreUpdateOutputs(NamedTuple):
    """A batch's outputs under the weights before its update. The arrays are [envs, steps]."""

    view: BatchView
    log_probs: np.ndarray
    values: np.ndarray
    next_values: np.ndarray
    decisions: np.ndarray  # the steps that the policy learns from: the valid ones, without any forced ones


class Targets(NamedTuple):
    """The targets of the loss. Each is float32 [envs, steps]."""

    start_log_probs: np.ndarray
    advantages: np.ndarray  # normalised, and weighted for lag
    returns: np.ndarray
    core_targets: np.ndarray
    decision_weights: np.ndarray  # 0 at a forced step, with a mean of 1 over the valid steps


class LossWeights(NamedTuple):
    """The learning rate and the loss weights, which change between updates."""

    value: float
    core: float
    learning_rate: float
    entropies: dict[str, float]  # by the names in ENTROPIES
    auxiliary: dict[str, float]  # by name, of the auxiliary losses that run in this update


class Ppo:
    def __init__(self, config: Config, spaces: Spaces, device: torch.device) -> None:
        self._config, self._device = config, device
        self.policy = Policy(config, spaces).to(device)
        if config.run.precision == "bfloat16" and device.type == "cpu":
            enable_bfloat16(self.policy)
        self._optimizer = Adam(self.policy, get_peak_value(config.ppo.learning_rate), config.ppo.max_gradient_norm)
        self._plugins = list(plugins.find_plugins(self.policy))
        has_user_plugins = any(spec.is_user_defined for spec in config.network_plugins)
        self.runner, thread_count = make_runner(device, has_user_plugins), config.run.threads or 1
        # `run.threads` threads encode images in parallel where possible, and are torch's intra-op threads otherwise.
        has_images = any(component.kind == "image" for component in spaces.components)
        encodes_in_parallel = (
            device.type == "cpu" and has_images and not PluginSpec(config.agent.encoder).is_user_defined
        )
        self._encoder_threads, self.torch_threads = (thread_count, 1) if encodes_in_parallel else (1, thread_count)
        self._first_visits = first_visits.FirstVisits()
        self._advantage_statistics, self._reward_counter = AdvantageStatistics(), RewardCounter()
        self._step_scale = StepScale()
        self._rng = np.random.default_rng(config.run.seed)

    def compute_pre_update_outputs(self, batch: Segment, digests: Sequence[bytes]) -> PreUpdateOutputs:
        """The part of an update that needs no novelty, and so runs concurrently with the critic."""
        view = BatchView(self.policy, batch, digests, self.runner.upload_table, self._encoder_threads)
        results = self.runner.run("start", partial(self._run_pre_update_pass, view), view.build_full_batch_inputs())
        log_probs, values, next_values = results.values.cpu().numpy().reshape(3, *batch.rewards.shape)
        decisions = batch.valid & ~view.find_forced_steps() if self._config.ppo.skip_forced_steps else batch.valid
        return PreUpdateOutputs(view, log_probs, values, next_values, decisions)

    @torch.no_grad()
    def _run_pre_update_pass(self, view: BatchView, inputs: DeviceInputs) -> dict[str, Tensor]:
        output, heads, row_count = view.compute_outputs(inputs)[0], self.policy.heads, len(inputs["now"])
        chunk_size = WIDE_CHUNK_ROWS if heads.is_wide and output.features.is_cpu else row_count

        def compute_log_probs(rows: slice) -> Tensor:
            return self._evaluate_actions(heads(output.select_rows(inputs["now"][rows])), inputs, rows).log_probs

        log_probs = torch.cat(
            [compute_log_probs(slice(offset, offset + chunk_size)) for offset in range(0, row_count, chunk_size)]
        )
        all_values = heads.values.denormalise(heads.compute_values(output, inputs.get(EPISODE_STEP)))
        values, next_values = take_rows(all_values, inputs["now"]), take_rows(all_values, inputs["next"])
        return {"log_probs": log_probs, "values": values, "next_values": next_values}

    def _evaluate_actions(self, outputs: Tensor, inputs: DeviceInputs, rows: slice = slice(None)) -> ActionEvaluation:
        masks = inputs["masks"].flatten(0, 1)[rows] if "masks" in inputs else None
        actions, writes = inputs["actions"].flatten(0, 1)[rows], inputs["writes"].flatten()[rows]
        return self.policy.heads.evaluate_actions(outputs, masks, actions, writes)

    def update(
        self, pre_update: PreUpdateOutputs, novelty: np.ndarray | None, step: int, cells: Cells | None = None
    ) -> dict[str, Any]:
        """Train on a batch at run step `step`. Returns metrics."""
        view, auxiliary_targets = pre_update.view, AuxiliaryTargets()
        if novelty is not None:
            auxiliary_targets = self.policy.core.compute_auxiliary_targets(
                view.steps, Novelty(novelty, view.digests, view.batch.visits, view.batch.valid), step
            )
        rewards = (
            view.batch.rewards + auxiliary_targets.bonuses + self._compute_visit_bonuses(view, novelty, cells, step)
        )
        ppo, valid, reward_size = self._config.ppo, view.batch.valid, float(self.policy.heads.values.reward_size)
        task_rewards, terminated = view.batch.valid_outcomes
        sparsity = objectives.compute_sparsity(task_rewards, reward_size) if ppo.adapt_to_sparsity else 0
        advantages, returns = self.compute_advantages(pre_update, rewards, sparsity)
        valid_returns = returns[valid]
        self._reward_counter.add_rewards(task_rewards, terminated)
        self._advantage_statistics.observe(
            advantages[pre_update.decisions], float(self.policy.heads.values.statistics[2])
        )
        self._step_scale.observe_returns(view.batch.episodes.wrapped_returns)
        self._step_scale.observe_rewards(task_rewards, terminated)
        if ppo.normalise_values:
            self.policy.heads.rescale_values(valid_returns)
        entropy_weights = {name: get_scheduled_value(getattr(ppo, name), step) for name in ENTROPIES}
        entropy_weights["action_entropy"] *= SPARSE_ENTROPY_FACTOR**sparsity
        weights = LossWeights(
            self._compute_value_weight(advantages[pre_update.decisions]) * SPARSE_VALUE_FACTOR**sparsity,
            auxiliary_targets.weight,
            get_scheduled_value(ppo.learning_rate, step),
            entropy_weights,
            self.schedule_auxiliary_weights(step),
        )
        with seed_torch(self._config.run.seed + 2**32 * (step % 2**31) + step, self._device):  # for plug-in dropout
            step_results = self.optimise(
                view, self.compute_targets(pre_update, advantages, returns, auxiliary_targets.targets), weights
            )
        *values, weights_norm = torch.cat(
            [*(result.values for result in step_results), self._optimizer.weights.norm()[None]]
        ).tolist()
        columns = defaultdict(list)
        for name, value in zip((name for result in step_results for name in result.names), values, strict=True):
            columns[name].append(value)
        metrics = {name: sum(column) / len(column) for name, column in columns.items()}
        if not np.isfinite(
            [weights_norm, *(metrics[name] for name in metrics if not name.startswith(plugins.PLUGIN_METRIC_PREFIX))]
        ).all():
            raise RunError(
                f"The loss is not finite at step {step:,}. The run has stopped, and its last checkpoint is unharmed. "
                "Reduce ppo.learning_rate."
            )
        metrics |= {WEIGHT_PREFIX + x: entropy_weights[x] for x in ENTROPIES if isinstance(getattr(ppo, x), list)}
        metrics["step_size"] = weights.learning_rate * self._step_scale.get_value(ppo.min_pace)
        self._step_scale.observe_kl(metrics["kl"], ppo.max_kl)
        metrics["explained_variance"] = objectives.compute_explained_variance(pre_update.values[valid], valid_returns)
        return auxiliary_targets.metrics | nest_metrics(
            {name: value for name, value in metrics.items() if math.isfinite(value)}
        )

    def _compute_advantage_divisor(self, advantages: np.ndarray) -> float:
        std = float(advantages.std(dtype=np.float64))
        if not self._config.ppo.steady_advantages:
            return std
        return max(std, self._advantage_statistics.variance**0.5) if self._reward_counter.has_signal else np.inf

    def _compute_value_weight(self, advantages: np.ndarray) -> float:
        """The value's errors are the advantages, so the same divisor keeps the ratio of the two gradients constant."""
        ppo, value_unit = self._config.ppo, float(self.policy.heads.values.statistics[1])
        relative_std = self._compute_advantage_divisor(advantages) / value_unit if ppo.balance_value_loss else 1
        return ppo.value_weight / min(1, max(MIN_RELATIVE_STD, relative_std))

    def schedule_auxiliary_weights(self, step: int) -> dict[str, float]:
        """A loss whose schedule has lowered its weight below MIN_WEIGHT is omitted."""
        weights = {}
        for name, (loss, schedule) in self.policy.losses.entries.items():
            weight = get_scheduled_value(schedule, step)
            factor = loss.get_scheduled_factor(step, self._reward_counter.reward_count)
            if factor >= 1 or weight * factor >= MIN_WEIGHT:
                weights[name] = weight * factor
        return weights

    def get_bonus_weight(self, step: int) -> float:
        """The weight of the first-visit bonus, or 0 once it has decayed below MIN_WEIGHT."""
        initial_weight, reward_count = self._config.novelty.first_visit, self._reward_counter.reward_count
        weight = first_visits.compute_bonus_weight(initial_weight, reward_count, step)
        return weight if weight >= MIN_WEIGHT else 0

    def _compute_visit_bonuses(
        self, view: BatchView, novelty: np.ndarray | None, cells: Cells | None, step: int
    ) -> np.ndarray | float:
        if not (weight := self.get_bonus_weight(step)):
            return 0.0
        keys, novelty = (cells.ids.tolist(), -cells.visits) if cells else (view.digests, novelty)
        bonuses = self._first_visits.compute_bonuses(view.batch, keys, novelty)
        self._reward_counter.has_bonuses |= bool(bonuses.any())
        return weight * float(self.policy.heads.values.reward_size) * bonuses

    def compute_advantages(
        self, pre_update: PreUpdateOutputs, rewards: np.ndarray, sparsity: float = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the policy's advantages and the value's targets. Only the first use `ppo.lambda_cut`."""
        ppo, (view, _, values, next_values, decisions) = self._config.ppo, pre_update
        ends = view.batch.terminated, view.batch.truncated
        estimate = partial(objectives.compute_advantages, rewards, values, next_values, *ends, ppo.gamma)
        gae_lambda = ppo.gae_lambda ** (SPARSE_LAMBDA_EXPONENT**sparsity)
        if (is_forced := view.batch.valid & ~decisions).any():  # a forced action adds no variance for λ to remove
            gae_lambda = np.where(np.roll(is_forced, -1, axis=1), 1, gae_lambda)
        advantages = estimate(gae_lambda)
        if not ppo.lambda_cut:
            return advantages, values + advantages
        task_rewards = np.where(view.batch.valid, view.batch.rewards, 0)
        noise = objectives.compute_reward_noise(task_rewards, float(self.policy.heads.values.reward_size))
        return estimate(gae_lambda * (1 - ppo.lambda_cut * noise)), values + advantages

    def compute_targets(
        self,
        pre_update: PreUpdateOutputs,
        advantages: np.ndarray,
        returns: np.ndarray,
        core_targets: np.ndarray | float = np.nan,
    ) -> Targets:
        batch, decisions = pre_update.view.batch, pre_update.decisions
        centred = advantages - advantages[decisions].mean(dtype=np.float64)
        std = self._compute_advantage_divisor(advantages[decisions])
        weighted_advantages = (
            centred / (std + 1e-30) * objectives.compute_lag_weights(pre_update.log_probs, batch.log_probs)
        )
        columns = np.broadcast_arrays(
            pre_update.log_probs,
            weighted_advantages,
            returns,
            np.where(batch.valid, core_targets, np.nan),
            decisions * (batch.valid.sum() / decisions.sum()),
        )
        return Targets._make(column.astype(np.float32) for column in columns)

    def optimise(self, view: BatchView, targets: Targets, weights: LossWeights) -> list[Results]:
        """Run an update's gradient steps. None reads from the device, so GPU work overlaps building the next inputs."""
        ppo, step_results, step = self._config.ppo, [], partial(self._run_gradient_step, view)
        self.policy.train()
        for _ in range(ppo.epochs):
            # A minibatch has whole environments, so a frame and the slots that later store it are encoded together.
            for env_indices in np.array_split(self._rng.permutation(len(view.batch.rewards)), ppo.minibatches):
                # The first step is always taken, so that a divergence from dropout cannot stop learning.
                inputs = self.build_inputs(view, targets, env_indices, weights)
                inputs["max_kl"] = np.array(ppo.max_kl if ppo.max_kl and step_results else np.inf, np.float32)
                step_results.append(self.runner.run("step", step, inputs))
        self.policy.eval()
        return step_results

    def build_inputs(
        self, view: BatchView, targets: Targets, env_indices: np.ndarray, weights: LossWeights
    ) -> HostInputs:
        ppo, scalars = self._config.ppo, {"value_weight": weights.value, "core_weight": weights.core}
        scalars |= {f"{name}_weight": weight for name, weight in weights.entropies.items()}
        rate_factor = weights.learning_rate / get_peak_value(ppo.learning_rate)
        scalars["step_scale"] = rate_factor * self._step_scale.get_value(ppo.min_pace)
        scalars |= {WEIGHT_PREFIX + name: weight for name, weight in weights.auxiliary.items()}
        inputs: HostInputs = {name: column[env_indices].ravel() for name, column in targets._asdict().items()}
        inputs |= {name: np.array(value, np.float32) for name, value in scalars.items()}
        field_groups = {
            group for name in weights.auxiliary for group in self.policy.losses.entries[name][0].field_groups
        }
        return view.build_minibatch_inputs(env_indices, field_groups) | inputs

    def _run_gradient_step(self, view: BatchView, inputs: DeviceInputs) -> dict[str, Tensor]:
        loss, metrics = self.compute_loss(view, inputs)
        step_scale = inputs["step_scale"] * (metrics["kl"] <= inputs["max_kl"])  # a branch would wait for the device
        return metrics | {"gradient_norm": self._optimizer.step(loss, step_scale)}

    def compute_loss(self, view: BatchView, inputs: DeviceInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss and its metrics."""
        ppo, policy = self._config.ppo, self.policy
        core_output, embeddings = view.compute_outputs(inputs)
        outputs = policy.heads(core_output)
        evaluation = self._evaluate_actions(outputs, inputs)
        log_ratios = (evaluation.log_probs - inputs["start_log_probs"]).clamp(max=MAX_LOG_RATIO)
        ratios = log_ratios.exp()
        compute_step_mean = inputs["step_weights"].dot  # over the valid steps
        compute_decision_mean = (inputs["step_weights"] * inputs["decision_weights"]).dot
        loss = compute_decision_mean(objectives.compute_clipped_losses(ratios, inputs["advantages"], ppo.clip))
        metrics = {"policy_loss": loss}

        def add_loss_term(name: str, weight: Tensor | float, term: Tensor) -> None:
            nonlocal loss
            loss, metrics[name] = loss + weight * term, term

        returns = policy.heads.values.normalise(inputs["returns"])
        values = policy.heads.compute_values(core_output, inputs.get(EPISODE_STEP))
        add_loss_term("value_loss", inputs["value_weight"], compute_step_mean((values - returns).square()))
        for name, entropies in evaluation.entropies.items():
            add_loss_term(name, -inputs[f"{name}_weight"], compute_decision_mean(entropies.contiguous()))
        if policy.heads.continuous_action_size:
            loss = loss + BOUNDS_WEIGHT * compute_step_mean(policy.heads.compute_bounds_loss(outputs))
        core_loss, core_metrics = policy.core.compute_loss(
            core_output, evaluation.push_logits, inputs["core_targets"], inputs["core_weight"]
        )
        loss, metrics = loss + core_loss, metrics | dict(core_metrics)
        loss_batch = LossBatch(inputs, core_output.features, embeddings, policy.heads)
        for name, (auxiliary_loss, _) in policy.losses.entries.items():
            if (weight := inputs.get(WEIGHT_PREFIX + name)) is not None:
                plugins.require_shape(auxiliary_loss, "forward", term := auxiliary_loss(loss_batch), ())
                metrics[WEIGHT_PREFIX + name] = weight = weight * auxiliary_loss.compute_adaptive_factor(
                    term.detach(), loss_batch
                )
                add_loss_term(auxiliary_loss.loss_metric or plugins.PLUGIN_METRIC_PREFIX + name, weight, term)
        for plugin in self._plugins:
            loss = plugins.add_extra_loss(loss, plugin)
            metrics |= plugins.get_plugin_metrics(plugin, self._device)
        ratio_changes = ratios.detach() - 1
        metrics["kl"] = compute_step_mean(ratio_changes - log_ratios.detach())
        metrics["clipped_share"] = compute_step_mean((ratio_changes.abs() > ppo.clip).float())
        return loss, metrics

    def reset_step_scale(self) -> None:
        self._step_scale = StepScale()

    def snapshot(self) -> tuple[dict[str, Any], Arrays]:
        arrays = add_prefix("policy", get_module_arrays(self.policy)) | add_prefix(
            "optimizer", self._optimizer.snapshot()
        )
        return {
            "advantage_statistics": asdict(self._advantage_statistics),
            "step_scale": asdict(self._step_scale),
            "reward_counter": asdict(self._reward_counter),
            "random": self._rng.bit_generator.state,
        }, arrays

    def restore(self, state: dict[str, Any], arrays: Arrays) -> None:
        load_weights(self.policy, select_by_prefix("policy", arrays))
        self._restore_statistics(state, arrays)
        self._rng.bit_generator.state = state["random"]

    def start_from(self, state: dict[str, Any], arrays: Arrays) -> None:
        """Continue from another run's checkpoint, which may differ in its auxiliary losses and novelty predictor."""
        weights = select_by_prefix("policy", arrays)
        load_weights(
            self.policy, {name: weights.get(name, own) for name, own in get_module_arrays(self.policy).items()}
        )
        self._restore_statistics(state, arrays)

    def _restore_statistics(self, state: dict[str, Any], arrays: Arrays) -> None:
        self._optimizer.restore(select_by_prefix("optimizer", arrays))
        self._advantage_statistics = AdvantageStatistics(**state["advantage_statistics"])
        self._step_scale = StepScale(**state["step_scale"])
        self._reward_counter = RewardCounter(**state["reward_counter"])
