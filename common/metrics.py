"""Every metric, defined once for metrics.jsonl, TensorBoard, Prometheus and docs/metrics.md."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Metric:
    key: str  # in metrics.jsonl
    group: str
    help: str
    label: str | None = None  # if set, the value is a dict keyed by this label; its size is bounded
    counter: bool = False
    exported_as: str | None = None  # if Prometheus's conventions require a different name
    live_only: bool = False  # exported to Prometheus but not written to the run's files

    @property
    def prometheus_name(self) -> str:
        return f"vsmm_{self.exported_as or self.key}{'_total' if self.counter else ''}"

    @property
    def tensorboard_tag(self) -> str:
        return f"{self.group}/{self.key}"


_TABLE = [
    Metric("step", "progress", "Environment steps trained on.", exported_as="step"),
    Metric("batch", "progress", "Batches trained on."),
    Metric("episodes", "progress", "Training episodes finished."),
    Metric(
        "seconds",
        "progress",
        "The learner's running time over all restarts, excluding suspensions.",
        exported_as="run_seconds",
    ),
    Metric("steps_per_second", "progress", "Throughput over the last 10 updates.", exported_as="throughput_hertz"),
    Metric("finished", "progress", "1 once the run has reached `run.steps` or a stop condition.", live_only=True),
    Metric("success_rate", "task", "Fraction of recent training episodes that succeeded.", exported_as="success_ratio"),
    Metric(
        "completed_share",
        "task",
        "Mean fraction of subtasks completed, such as Mortar Mayhem's commands.",
        exported_as="completed_ratio",
    ),
    Metric("mean_return", "task", "Mean undiscounted return of recent training episodes, before any wrappers."),
    Metric("mean_wrapped_return", "task", "Mean return after the wrappers, if it differs from `mean_return`."),
    Metric("mean_length", "task", "Mean length of recent training episodes.", exported_as="mean_length_steps"),
    Metric("mean_step_reward", "task", "Mean reward per step over the last 10 batches, before any wrappers."),
    Metric("episode_info", "task", "Mean of each number in the last `info` of recent training episodes.", "key"),
    Metric(
        "step_info", "task", "Mean of each of `task.info_keys` over the last 10 batches' steps that report it.", "key"
    ),
    Metric("curriculum_stage", "task", "The stage that all scores of this step are from, counted from 0."),
    Metric("stage_success_rate", "task", "`success_rate` by stage.", "stage", exported_as="stage_success_ratio"),
    Metric("stage_mean_return", "task", "`mean_return` by stage.", "stage"),
    Metric("stage_mean_step_reward", "task", "`mean_step_reward` by stage.", "stage"),
    Metric(
        "task_success_rate", "task", "`success_rate` by task of a mixture.", "task", exported_as="task_success_ratio"
    ),
    Metric("task_mean_return", "task", "`mean_return` by task of a mixture.", "task"),
    Metric("task_mean_step_reward", "task", "`mean_step_reward` by task of a mixture.", "task"),
    Metric("pushes_per_episode", "memory", "Mean number of pushes in recent training episodes."),
    Metric(
        "unchanged_length",
        "memory",
        "Mean number of consecutive steps in an episode with unchanged memory.",
        exported_as="unchanged_length_steps",
    ),
    Metric(
        "slot_occupancy",
        "memory",
        "Fraction of slots that are filled at an episode's last step.",
        exported_as="slot_occupancy_ratio",
    ),
    Metric(
        "slot_age",
        "memory",
        "At an episode's last step, steps since the slot's frame was observed. A subset if there are over 32 slots.",
        "slot",
        exported_as="slot_age_steps",
    ),
    Metric(
        "read_age",
        "memory",
        "`recall`: attention-weighted mean age of the slots.",
        exported_as="read_age_steps",
    ),
    Metric("read_peak", "memory", "`recall`: a head's largest attention weight.", exported_as="read_peak_ratio"),
    Metric("part_metrics", "memory", "Metrics reported by user plug-ins, and their losses by class name.", "name"),
    Metric("distinct_frames", "novelty", "Distinct frames in the last batch."),
    Metric("distinct_hashes", "novelty", "Keys in the count table."),
    Metric(
        "collision_share",
        "novelty",
        "Fraction of the last batch's distinct frames whose hash collides with another's.",
        exported_as="collision_ratio",
    ),
    Metric("distinct_cells", "novelty", "Cells of similar images that the last batch visited."),
    Metric("cell_share", "novelty", "Fraction of that batch's frames that are in a cell.", exported_as="cell_ratio"),
    Metric("autoencoder_loss", "novelty", "Mean reconstruction error over the last batch's steps."),
    Metric(
        "intrinsic_reward",
        "novelty",
        "Mean intrinsic reward per step, after clipping and β; not applied in the warm-up.",
    ),
    Metric("hint_weight", "novelty", "The hint's weight in the loss."),
    Metric("hint_loss", "novelty", "Cross-entropy between the push decision and the hint."),
    Metric("retention_loss", "novelty", "`recall`: its auxiliary losses, weighted and summed, in units of 0.05."),
    Metric("rarity_loss", "novelty", "`recall`: squared error in predicting a slot's novelty."),
    Metric("policy_loss", "ppo", "The clipped policy loss. PPO's metrics are means over the update."),
    Metric("value_loss", "ppo", "Mean squared error of the value, in units of the returns' standard deviation."),
    Metric("separation_loss", "ppo", "Similarity of the embeddings of distinct recurring frames."),
    Metric("inverse_loss", "ppo", "Cross-entropy of the action, predicted from the frames before and after it."),
    Metric(
        "loss_weight", "ppo", "The weight of each auxiliary loss and scheduled entropy, after its schedule.", "name"
    ),
    Metric("action_entropy", "ppo", "Entropy of the discrete actions, in nats."),
    Metric("continuous_entropy", "ppo", "Entropy of the continuous actions before clipping, in nats."),
    Metric("push_entropy", "ppo", "Entropy of the push decision, in nats."),
    Metric(
        "explained_variance", "ppo", "Fraction of the returns' variance that the values explained before the update."
    ),
    Metric("gradient_norm", "ppo", "Norm of the gradient, before it is clipped."),
    Metric("step_size", "ppo", "Adam's step size: the learning rate times the adaptive step scale."),
    Metric("kl", "ppo", "Estimated KL divergence of the policy from the pre-update policy."),
    Metric(
        "clipped_share",
        "ppo",
        "Fraction of steps whose probability ratio lay outside the clip range.",
        exported_as="clipped_ratio",
    ),
    Metric(
        "eval_success_rate",
        "evaluation",
        "Success rate in the latest evaluation during training.",
        "variant",
        exported_as="eval_success_ratio",
    ),
    Metric(
        "eval_completed_share",
        "evaluation",
        "Mean completed fraction in that evaluation.",
        "variant",
        exported_as="eval_completed_ratio",
    ),
    Metric("eval_mean_return", "evaluation", "Mean return in that evaluation.", "variant"),
    Metric(
        "eval_mean_length",
        "evaluation",
        "Mean episode length in that evaluation.",
        "variant",
        exported_as="eval_mean_length_steps",
    ),
    Metric("eval_mean_step_reward", "evaluation", "Mean reward per step in that evaluation.", "variant"),
    Metric("eval_episode_info", "evaluation", "`episode_info` in that evaluation of the unmodified task.", "key"),
    Metric("eval_step_info", "evaluation", "`step_info` in that evaluation of the unmodified task.", "key"),
    Metric(
        "policy_lag", "system", "Updates between the weights that collected the last batch and those trained on it."
    ),
    Metric("live_actors", "system", "Actors that sent a message recently."),
    Metric("idle_actors", "system", "Live actors without a shard of the current batch."),
    Metric("dropped_segments", "system", "Late or duplicate segments, since the learner started.", counter=True),
    Metric("refused_messages", "system", "Messages that the learner rejected, since it started.", counter=True),
    Metric("received_bytes", "system", "Bytes from the actors' sockets, since the learner started.", counter=True),
    Metric("sent_bytes", "system", "Bytes to the actors, since the learner started.", counter=True),
    Metric(
        "resident_bytes",
        "system",
        "Resident memory of the learner, the critic, all actors, and the largest actor.",
        "process",
    ),
    Metric("gpu_bytes", "system", "GPU memory that torch has reserved.", "process"),
    Metric("update_age_seconds", "system", "Time since the last update, or since the learner started.", live_only=True),
    Metric(
        "critic_wait_seconds",
        "system",
        "How long the learner has been waiting for the critic's response.",
        live_only=True,
    ),
    Metric("critic_batches", "system", "Batches that the critic has processed.", live_only=True),
    Metric(
        "critic_refused_messages",
        "system",
        "Messages that the critic rejected, since it started.",
        counter=True,
        live_only=True,
    ),
]
METRICS = {metric.key: metric for metric in _TABLE}


def nest_metrics(flat_metrics: Mapping[str, float | None]) -> dict[str, Any]:
    """Convert each entry named `key.label` to the nested form {key: {label: value}}."""
    metrics: dict[str, Any] = {}
    for name, value in flat_metrics.items():
        key, _, label = name.partition(".")
        metrics[key] = metrics.get(key, {}) | {label: value} if label else value
    return metrics


def iterate_samples(metrics: Mapping[str, Any]) -> Iterator[tuple[Metric, str | None, float]]:
    """Yield (metric, label value, sample) for each value in `metrics`, skipping None."""
    for key, value in metrics.items():
        metric = METRICS[key]
        for label, sample in (value or {}).items() if metric.label else [(None, value)]:
            if sample is not None:
                yield metric, label, sample


def format_reference_table() -> str:
    """The table in docs/metrics.md."""
    rows = ["| Group | Key | Prometheus | Meaning |", "| --- | --- | --- | --- |"]
    for metric in METRICS.values():
        key, label = "" if metric.live_only else f"`{metric.key}`", f"{{{metric.label}}}" if metric.label else ""
        rows.append(f"| {metric.group} | {key} | `{metric.prometheus_name}{label}` | {metric.help} |")
    return "\n".join(rows)


if __name__ == "__main__":
    print(format_reference_table())
