"""Every setting of a run, with its range and its help text. docs/configuration.md is generated from these."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import ValidationError, model_validator

from ..errors import InputError, make_unknown_name_error
from .fields import Count, Section, define_setting
from .methods import METHOD_SETTINGS, METHODS, SOURCE_SETTINGS, SOURCES, Method, find_method
from .plugin_spec import PluginSpec
from .schedules import RateSchedule, Schedule, WeightSchedule, get_peak_value
from .tables import merge_tables
from .task import MixedTask, Stage, TaskSection


class RunSection(Section):
    seed: Count = define_setting(0, "Seeds the weights, the environments and the sampling.", ge=0, lt=2**32)
    steps: Count = define_setting(
        1_000_000, "Environment steps to train for, rounded up to whole batches.", ge=1, le=10**12
    )
    stop_at: float | None = define_setting(
        None, "Stop once the success rate of 300 training episodes reaches this.", gt=0, le=1
    )
    stop_at_return: float | None = define_setting(
        None, "Stop once the mean return of at least 100 training episodes reaches this."
    )
    init_from: str | None = define_setting(
        None,
        "A run or an exported agent whose weights and optimiser this one starts from, with its `[agent]`, and its "
        "`[task]` unless another is named.",
    )
    init_checkpoint: str | Count | None = define_setting(
        None, "The checkpoint of that run: `latest` (if unset), `best` or a step."
    )
    actors: Count | None = define_setting(
        None,
        "Actors to start. Unset: one per spare core, or per core if images rarely repeat; at most one per segment, "
        "or with a GPU one per 4 environments.",
        ge=0,
        le=1024,
    )
    device: str = define_setting(
        "auto",
        "The learner's device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if it benchmarks faster than the CPU.",
    )
    precision: Literal["auto", "float32", "bfloat16"] = define_setting(
        "auto",
        "Dtype of a CPU learner's large matrix products. `auto` selects `bfloat16` if it is supported and faster.",
    )
    threads: Count | None = define_setting(
        None,
        "The learner's threads. Unset: 1 if three quarters of the images repeat, else one per core, at most 8.",
        ge=1,
        le=256,
    )
    lag: Count = define_setting(
        1, "1 collects the next batch during the current update; 0 waits for the new weights.", ge=0, le=1
    )
    checkpoint_seconds: float = define_setting(
        30, "Time between checkpoints. In its first ten minutes a run saves more often.", gt=0
    )
    checkpoint_every: Count = define_setting(
        0, "Keep the first checkpoint from each multiple of this many steps for good; 0 keeps none.", ge=0
    )
    patience_seconds: float = define_setting(5, "Timeout after which an unresponsive actor's work is reassigned.", ge=1)
    hang_seconds: float = define_setting(
        30, "An environment call times out once it exceeds both this and 10 times the longest earlier call.", ge=1
    )


MAX_CAPACITY = 4096


class AgentSection(Section):
    method: str = define_setting("recall", "".join(f"`{name}`, " for name in METHODS) + "or your own `module:Class`.")
    options: dict[str, Any] = define_setting(
        {}, "Keyword arguments for `recall`, `gru`, `transformer` or your own memory."
    )
    capacity: Count = define_setting(
        1,
        "Slots in the memory. `recall` has 128, or 32 if images rarely repeat.",
        ge=1,
        le=MAX_CAPACITY,
    )
    slot_reader: str = define_setting(
        "recall", "How `recall` reads its slots: `recall`, `attention` or `module:Class`, with any options in brackets."
    )
    eviction_policy: str = define_setting(
        "recall",
        "Which frame `recall` evicts: `recall`, `fifo`, `random`, `reservoir`, `least-attended`, `least-novel` or "
        "`module:Class`, with any options in brackets.",
    )
    encoder: str = define_setting(
        "plain",
        "`plain`; `pooled`, which also detects a small object at any position; `palette`, which is `pooled` and also "
        "encodes which colours are present; or `module:Class`.",
    )
    embedding: Count = define_setting(64, "Size of a frame's embedding.", ge=2, le=1024)
    hidden: Count = define_setting(128, "Size of the hidden layers and of the LSTM.", ge=2, le=2048)
    products: bool = define_setting(
        True, "Give the network the product of the frame's embedding with the memory's content."
    )
    readers: Count = define_setting(
        0, "Show the network this many learned mixtures of the slots; 0 shows it every slot.", ge=0, le=16
    )
    clock: Count = define_setting(
        0, "Give the network the steps since the last push, capped at this value; 0 disables it.", ge=0, le=1024
    )
    push_bias: float = define_setting(0, "The push logit before any training.", ge=-10, le=10)
    initial_deviation: float = define_setting(
        0.6, "Standard deviation of a continuous action before any training, where its bounds are ±1.", gt=0, le=10
    )
    value_network: bool = define_setting(
        False, "Give the value hidden layers of its own, which also see the episode's step."
    )
    observation_deltas: bool = define_setting(
        False, "Show the agent the change of each continuous entry since the previous step."
    )
    previous_action: bool = define_setting(
        False, "Show the agent its last action. On for the methods that take options."
    )
    previous_reward: bool = define_setting(False, "Show the agent its last reward. On for the same methods.")


class BatchSection(Section):
    segments: Count = define_setting(
        4, "Segments in a batch. Their environments are split evenly among the actors.", ge=1, le=1024
    )
    envs: Count = define_setting(
        16, "Environments in a segment. Unset: fewer if they are costly to create.", ge=1, le=4096
    )
    steps: Count = define_setting(
        32,
        "Steps of each environment in a segment; also how far a recurrent memory backpropagates. "
        "Unset: raised as `envs` is lowered.",
        ge=1,
        le=4096,
    )
    stagger: bool = define_setting(
        False, "Where episodes are equally long, advance each environment by a random offset, once."
    )

    @property
    def env_count(self) -> int:
        return self.segments * self.envs

    @property
    def unset_keys(self) -> set[str]:
        """The keys that a new run may still adapt to the cost of the task's instances."""
        return {"envs", "steps"} - self.model_fields_set

    @property
    def size(self) -> int:
        return self.env_count * self.steps


class PpoSection(Section):
    epochs: Count = define_setting(3, "Passes over a batch.", ge=1, le=100)
    minibatches: Count = define_setting(4, "Gradient steps per epoch. Each takes whole environments.", ge=1)
    learning_rate: RateSchedule = define_setting(
        1e-3,
        "Adam's step size. Like the weights of entropies and auxiliary losses, it may be a schedule.",
    )
    min_pace: float = define_setting(
        0.1,
        "Minimum scale of the step size, reached as a task becomes solved; 1 disables that scaling.",
        gt=0,
        le=1,
    )
    gamma: float = define_setting(0.99, "Discount factor.", ge=0, le=1)
    gae_lambda: float = define_setting(0.95, "λ of the advantage estimate.", ge=0, le=1)
    clip: float = define_setting(0.2, "How far the probability ratio may move from 1.", gt=0, le=1)
    lambda_cut: float = define_setting(
        0, "Share of λ that is cut after a reward, if rewards change from step to step by about their size.", ge=0, le=1
    )
    adapt_to_sparsity: bool = define_setting(
        False, "Where few steps have a reward, cube λ, halve `action_entropy` and multiply `value_weight` by 6."
    )
    skip_forced_steps: bool = define_setting(
        True, "Leave steps whose mask allows only one action out of the policy's loss and statistics, with λ = 1."
    )
    max_kl: float = define_setting(
        0,
        "Lower the step size while updates exceed 0.3 times this KL divergence, and skip gradient steps above it, "
        "except an update's first; 0 disables both.",
        ge=0,
    )
    steady_advantages: bool = define_setting(
        False, "Do not scale up the advantages of a batch without rewards, and ignore them before the first reward."
    )
    value_weight: float = define_setting(0.5, "Weight of the squared value error.", ge=0)
    balance_value_loss: bool = define_setting(
        False, "Divide that weight by the advantages' deviation in the value's units, clipped to [0.03, 1]."
    )
    normalise_values: bool = define_setting(True, "Learn values in units of the returns' running standard deviation.")
    action_entropy: WeightSchedule = define_setting(0.05, "Weight of the entropy of discrete actions.")
    continuous_entropy: WeightSchedule = define_setting(0.0, "Weight of the entropy of continuous actions.")
    push_entropy: WeightSchedule = define_setting(0.01, "Weight of the push decision's entropy.")
    separation: WeightSchedule = define_setting(
        0.3, "Weight of the loss that keeps the embeddings of recurring frames apart."
    )
    separation_half_life: Count = define_setting(0, "Half-life of that weight, in rewards; 0 disables decay.", ge=0)
    inverse: WeightSchedule = define_setting(
        0, "Weight of the loss for predicting the action from the frames before and after."
    )
    auxiliary_losses: dict[str, WeightSchedule] = define_setting(
        {}, "Weights by `module:Class`, `inverse` or `separation`, with any options in brackets.", max_length=16
    )
    max_gradient_norm: float = define_setting(0.5, "Gradients are clipped to this norm.", gt=0)


class NoveltySection(Section):
    source: str = define_setting(
        "none",
        "`exact`, `phash`, `autoencoder`, `surprise` or `module:Class`. `auto`, the default where it applies, "
        "is `exact` if frames repeat, else `autoencoder`.",
    )
    first_visit: float = define_setting(
        0, "Bonus for a frame that is new in its episode, at the start, in units of the task's rewards.", ge=0
    )
    max_cells: Count = define_setting(
        1024, "Where images rarely repeat, that bonus counts up to this many cells of similar ones.", ge=0, le=16_384
    )
    hint_weight: float = define_setting(0.2, "`guided`: weight of the hint at the start.", ge=0)
    hint_half_life: Count = define_setting(
        200_000, "`guided`: half-life of the hint's weight, in steps; 0 disables decay.", ge=0
    )
    surprise_below: float = define_setting(
        0.33, "`surprise`: the hint is to push a frame whose predicted probability was below this.", gt=0, le=1
    )
    beta: float = define_setting(0.001, "β: the largest intrinsic reward per step.", ge=0)
    decay: float = define_setting(0.999, "λ of the running mean and variance of the intrinsic reward.", ge=0, lt=1)
    warmup_steps: Count = define_setting(
        200_000, "Steps in which the intrinsic reward is computed but not applied.", ge=0
    )
    max_counts: Count = define_setting(
        100_000, "Maximum hashes in the count table; beyond it the least frequent are evicted.", ge=2, le=10**7
    )
    norm: Literal["l1", "l2"] = define_setting("l1", "The autoencoder's error: mean absolute, or root mean square.")
    learning_rate: float = define_setting(1e-3, "The autoencoder's step size.", gt=0, le=1)
    samples: Count = define_setting(
        32, "Frames that the autoencoder trains on per batch, sampled by visit count.", ge=1, le=4096
    )


class EvalSection(Section):
    every: Count = define_setting(250_000, "Steps between evaluations during training; 0 turns them off.", ge=0)
    at_peaks: bool = define_setting(
        True, "Also evaluate the weights with the highest training score, once the task is solved or that score falls."
    )
    episodes: Count = define_setting(
        32, "Episodes of the task, and of each variant, in such an evaluation.", ge=1, le=10_000
    )
    greedy: bool = define_setting(False, "Take the likeliest action in such an evaluation, instead of sampling.")
    endless_length: Count = define_setting(
        1024,
        "If the task declares no time limit, and no episode has ended in training or within this many steps, an "
        "evaluation stops there, and scores the mean reward per step.",
        ge=1,
    )
    max_length: Count = define_setting(100_000, "Steps after which an evaluation episode is truncated.", ge=1)
    max_seconds: float | None = define_setting(
        None, "Time allowed for each variant. Unset: as long as `every` steps of training took, and at least 30.", gt=0
    )
    variants: dict[str, dict[str, Any]] = define_setting(
        {}, "Named sets of task options to evaluate too. `memory` has `longer`, which `{}` removes.", max_length=16
    )


class Config(Section):
    run: RunSection = RunSection()
    task: TaskSection = TaskSection()
    agent: AgentSection = AgentSection()
    batch: BatchSection = BatchSection()
    ppo: PpoSection = PpoSection()
    novelty: NoveltySection = NoveltySection()
    eval: EvalSection = EvalSection()

    @property
    def method(self) -> Method:
        if method := find_method(self.agent.method):
            return method
        raise InputError(
            f"{make_unknown_name_error('method', self.agent.method, METHODS)} For your own memory, write module:Class."
        )

    @property
    def slots(self) -> int:
        return self.agent.capacity if "agent.capacity" in self.method.settings else 0

    @property
    def weighted_losses(self) -> list[tuple[PluginSpec, Schedule]]:
        """Losses with a weight above 0. An entry of `ppo.auxiliary_losses` replaces the default of the same name."""
        ppo = self.ppo
        default_options = {"separation": {"half_life": ppo.separation_half_life}}
        weights = {"separation": ppo.separation, "inverse": ppo.inverse}
        entries = [(PluginSpec.parse(text, "auxiliary loss"), weight) for text, weight in ppo.auxiliary_losses.items()]
        entries = [
            (PluginSpec(name), weights[name]) for name in weights if all(x.name != name for x, _ in entries)
        ] + entries
        return [
            (replace(spec, keywords=default_options.get(spec.name, {}) | spec.keywords), weight)
            for spec, weight in entries
            if get_peak_value(weight)
        ]

    @property
    def network_plugins(self) -> list[PluginSpec]:
        """Specs of the policy components that may be user-defined."""
        agent = self.agent
        return [
            PluginSpec(agent.method),
            PluginSpec(agent.encoder),
            PluginSpec.parse(agent.slot_reader, "slot reader"),
            PluginSpec.parse(agent.eviction_policy, "eviction policy"),
            *(spec for spec, _ in self.weighted_losses),
        ]

    @property
    def plugins(self) -> list[PluginSpec]:
        return [*self.network_plugins, PluginSpec(self.novelty.source)]

    def get_value(self, key: str) -> Any:
        section, name = key.split(".")
        return getattr(getattr(self, section), name)

    @model_validator(mode="after")
    def _validate_method_settings(self) -> Self:
        method, agent, source = self.method, self.agent, self.novelty.source
        for key, valid_values in (("agent.encoder", ("plain", "pooled", "palette")), ("novelty.source", SOURCES)):
            if not PluginSpec(self.get_value(key)).is_user_defined and self.get_value(key) not in valid_values:
                raise make_unknown_name_error(key, self.get_value(key), valid_values)
        if source not in method.sources and not (PluginSpec(source).is_user_defined and method.sources != ("none",)):
            raise InputError(
                f"novelty.source = {source!r} does not go with the method {agent.method!r}. "
                f"Set it to {' or '.join(map(repr, method.sources))}, or leave it out."
            )
        for key, value in method.required_values.items():
            if self.get_value(key) != value:
                raise InputError(f"The method {agent.method!r} needs {key} = {json.dumps(value)}.")
        names = [spec.short_name for spec, _ in self.weighted_losses]
        if len(set(names)) < len(names):
            raise InputError(f"ppo.auxiliary_losses are logged by their class names, which must differ: {names}.")
        return self

    @property
    def inapplicable_keys(self) -> list[str]:
        """The settings that have no effect with this method and source of novelty."""
        keys = [key for key in METHOD_SETTINGS if key not in self.method.settings + self.method.other_settings]
        return keys + list(SOURCE_SETTINGS if self.novelty.source == "none" else ())

    def reset_settings(self, keys: Iterable[str]) -> "Config":
        """Return a copy in which `keys` have their general defaults."""
        tables = self.to_tables()
        for section, name in (key.split(".") for key in keys):
            tables[section].pop(name, None)
        return validate_config(tables)

    def require_applicable_settings(self) -> None:
        """Reject settings that have no effect. For new runs only: a stored configuration may contain them."""
        defaults = Config.model_construct()
        for key in self.inapplicable_keys:
            is_agent_key = key.startswith("agent.")
            if self.get_value(key) != defaults.get_value(key) and not (is_agent_key and self.run.init_from):
                reason = "novelty.source = 'none'" if key in SOURCE_SETTINGS else f"the method {self.agent.method!r}"
                takes_options = is_agent_key and self.method.takes_options
                suggestion = "Its own options go under agent.options." if takes_options else "Leave it out."
                raise InputError(f"{key} does not apply to {reason}. {suggestion}")

    @model_validator(mode="after")
    def _validate_vector_settings(self) -> Self:
        for key in ("batch.stagger", "task.stateful") if self.task.vector else ():
            if self.get_value(key):
                raise InputError(
                    f"{key} advances environments one at a time, which a VectorEnv cannot do. Set {key} = false."
                )
        if self.task.vector and self.batch.steps < 2:
            raise InputError("A VectorEnv may spend a step on a reset, so batch.steps must be 2 or more.")
        return self

    @model_validator(mode="after")
    def _validate_cross_section_limits(self) -> Self:
        if self.novelty.source == "surprise" and self.batch.steps < 3:
            raise InputError("novelty.source = 'surprise' looks two steps back, so batch.steps must be 3 or more.")
        env_count = self.batch.env_count
        if self.ppo.minibatches > env_count:
            raise InputError(f"ppo.minibatches must be at most {env_count}, the number of environments in a batch.")
        if len(self.task.mixture) > env_count:
            raise InputError(f"task.mixture has more tasks than a batch has environments ({env_count}).")
        if env_count > MAX_ENVS or self.batch.size > MAX_BATCH_STEPS:
            raise InputError(
                f"A batch may hold {MAX_ENVS:,} environments and {MAX_BATCH_STEPS:,} steps; this one has "
                f"{env_count:,} and {self.batch.size:,}. Lower batch.segments, batch.envs or batch.steps."
            )
        if "task" in self.eval.variants:
            raise InputError("eval.variants: the name 'task' is reserved for the unmodified task. Choose another.")
        if names := self.eval.variants.keys() & set(self.task.mixture_labels):
            raise InputError(f"{min(names)!r} names both a variant and a task of task.mixture. Rename one.")
        if self.run.init_checkpoint is not None and not self.run.init_from:
            raise InputError("run.init_checkpoint names a checkpoint of --init-from, which is not given.")
        return self

    def replace_task(self, task: TaskSection) -> "Config":
        return self if task is self.task else self.model_copy(update={"task": task})

    def select_stage(self, stage: int) -> "Config":
        return self.replace_task(self.task.select_stage(stage))

    def override_task_options(self, options: dict[str, Any]) -> "Config":
        return self.replace_task(self.task.override_options(options))

    def to_tables(self) -> dict[str, Any]:
        """The settings as TOML tables. TOML has no null, so unset values are omitted."""
        return self.model_dump(exclude_none=True, exclude={"batch": self.batch.unset_keys})

    def adopt_task_fit(self, recorded: "Config") -> "Config":
        """Take from an earlier start of the same run those unset settings that a new run fits to the task."""
        batch, changes = self.batch, {}
        if "envs" in batch.unset_keys and recorded.batch.envs < batch.envs:
            step_count = batch.steps * (batch.envs // recorded.batch.envs if "steps" in batch.unset_keys else 1)
            changes = {"envs": recorded.batch.envs, "steps": step_count}
        task = {"max_pixels": recorded.task.max_pixels} if self.task.max_pixels is None else {}
        return self.apply_overrides({"task": task, "batch": {"envs": batch.envs, "steps": batch.steps} | changes})

    def equals_ignoring_hardware(self, other: "Config") -> bool:
        """Compare, ignoring `run.device`, an `auto` `run.precision`, `task.stateful` and inapplicable settings."""
        precision = other.run.precision if "auto" in (self.run.precision, other.run.precision) else self.run.precision
        changes = {
            "run": {"device": other.run.device, "precision": precision},
            "task": {"stateful": other.task.stateful},
        }
        keys = self.inapplicable_keys if self.agent.method == other.agent.method else []
        return self.apply_overrides(changes).reset_settings(keys) == other.reset_settings(keys)

    def apply_overrides(self, changes: Mapping[str, Any]) -> "Config":
        return validate_config(merge_tables(self.to_tables(), changes))


MAX_ENVS = 2**14
MAX_BATCH_STEPS = 2**20
SECTIONS: dict[str, type[Section]] = {name: type(field.default) for name, field in Config.model_fields.items()}
ROW_TYPES = {"task.curriculum": Stage, "task.mixture": MixedTask}
KEYS = [f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields]


# Settings that control a run's duration and resources, not what it learns.
STOP_SETTINGS = "run.steps", "run.stop_at", "run.stop_at_return"
MUTABLE_SETTINGS = (
    *STOP_SETTINGS,
    "run.actors",
    "run.device",
    "run.precision",
    "run.threads",
    "run.checkpoint_seconds",
    "run.checkpoint_every",
    "run.patience_seconds",
    "run.hang_seconds",
    "task.stateful",
)


def find_changed_settings(old_config: Config, new_config: Config) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each changed setting outside MUTABLE_SETTINGS and `[eval]`."""
    old_tables, new_tables = old_config.model_dump(mode="json"), new_config.model_dump(mode="json")
    return {
        f"{section}.{key}": (old_value, new_tables[section][key])
        for section, table in old_tables.items()
        for key, old_value in table.items()
        if section != "eval" and f"{section}.{key}" not in MUTABLE_SETTINGS and old_value != new_tables[section][key]
    }


def require_same_run(old_config: Config, new_config: Config, source: object) -> None:
    """Only `resume` changes a run's settings, since it checks and records the change."""
    for name, (old_value, new_value) in find_changed_settings(old_config, new_config).items():
        raise InputError(
            f"{source} has {name} = {new_value!r}, but the run was trained with {old_value!r}. "
            "Restore that value, apply the change with `vsmm resume`, or start a new run in another directory."
        )


def validate_config(tables: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(dict(tables))
    except ValidationError as error:
        raise convert_validation_error(error, KEYS) from None


def convert_validation_error(error: ValidationError, keys: list[str], kind: str = "key") -> InputError:
    """Convert pydantic's first validation error to a one-sentence InputError."""
    first_error = error.errors()[0]
    key = ".".join(map(str, first_error["loc"]))
    if first_error["type"] == "extra_forbidden":
        if isinstance(first_error["input"], dict) and first_error["input"]:
            key += f".{next(iter(first_error['input']))}"
        if (row_type := ROW_TYPES.get(table := key.rsplit(".", 2)[0])) and len(first_error["loc"]) == 4:
            keys = [f"{table}.{first_error['loc'][2]}.{name}" for name in row_type.model_fields]
        same_name_keys = [valid_key for valid_key in keys if valid_key.split(".")[-1] == key.split(".")[-1]]
        return make_unknown_name_error(kind, key, same_name_keys or keys)
    if first_error["type"] == "model_type":
        return InputError(f"{key} = {first_error['input']!r}: {key} is a section. Write [{key}] with its keys below.")
    reason = first_error["msg"].replace("Input should", "it must").removeprefix("Value error, ")
    return InputError(f"{key} = {first_error['input']!r:.200}: {reason}.")
