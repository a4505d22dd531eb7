"""The `[task]` section, with its curriculum and its mixture."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ..errors import InputError
from .fields import Count, Section, define_setting
from .tables import merge_tables

MAX_STAGES, MAX_MIXED_TASKS = 64, 16


class Stage(Section):
    """A stage ends when any of its conditions holds."""

    options: dict[str, Any] = Field(default_factory=dict)
    until_success_rate: float | None = Field(None, gt=0, le=1)
    until_return: float | None = None
    until_step: Count | None = Field(None, ge=1)

    @property
    def has_end(self) -> bool:
        return (self.until_success_rate, self.until_return, self.until_step) != (None, None, None)


class MixedTask(Section):
    name: str | None = None  # unset: `task.name`. A task of that name also inherits `task.options`
    options: dict[str, Any] = Field(default_factory=dict)
    wrappers: list[str] | None = None  # unset: `task.wrappers`
    weight: float = Field(1, gt=0, le=1e6)
    label: str | None = Field(None, min_length=1, max_length=200)


class TaskSection(Section):
    name: str = define_setting("memory", "A built-in task or a Gymnasium id, `module:Id` included.")
    options: dict[str, Any] = define_setting({}, "Passed to the environment; to its `reset` for Memory Gym.")
    wrappers: list[str] = define_setting(
        [], "Gymnasium wrappers, innermost first: `module:Name` or `module:Name(key=value)`."
    )
    vector: bool = define_setting(
        False, "Step a `VectorEnv`. On by itself for `envpool:ID`, and for an id with only a vector entry point."
    )
    max_pixels: Count | None = define_setting(
        None,
        "A larger image is reduced; 0 keeps its size. Unset: 16,384, or 0 with your own encoder or novelty source.",
        ge=0,
    )
    frame_key: str | None = define_setting(None, "Show the agent only this entry of a Dict observation.")
    channels: Literal["first", "last"] | None = define_setting(
        None, "Treat every Box of three or more axes as an image, with channels first or last."
    )
    quantise: bool = define_setting(
        False,
        "Use only the observation's single image, quantised to 256 levels between its bounds. Saves memory.",
    )
    stateful: bool | None = define_setting(
        None, "An instance runs its episodes in an order independent of the seed. Unset: detected by a probe."
    )
    info_keys: list[Annotated[str, Field(min_length=1, max_length=64)]] = define_setting(
        [], "Keys of `info` to average over all steps that report them, as `step_info`.", max_length=16
    )
    curriculum: list[Stage] = define_setting(
        [],
        "Stages, each with `options`, and all but the last with `until_success_rate`, `until_return` or `until_step`.",
        max_length=MAX_STAGES,
    )
    mixture: list[MixedTask] = define_setting(
        [],
        "Tasks with equal spaces to train on together, each with any of `name`, `options`, `wrappers`, `weight` and "
        "`label`.",
        max_length=MAX_MIXED_TASKS,
    )

    @model_validator(mode="after")
    def _validate_stages_and_labels(self) -> Self:
        for index, stage in enumerate(self.curriculum):
            if stage.has_end == (index == len(self.curriculum) - 1):
                raise InputError(
                    f"task.curriculum, stage {index}: every stage but the last needs until_success_rate, until_return "
                    "or until_step, and the last has none. To end the run, set run.stop_at or run.steps."
                )
        steps = [stage.until_step for stage in self.curriculum if stage.until_step]
        if steps != sorted(set(steps)):
            raise InputError(f"task.curriculum: until_step counts from the run's start, so {steps} must increase.")
        if len({"task", *self.mixture_labels}) <= len(self.mixture):
            raise InputError(
                f"task.mixture has the labels {self.mixture_labels}, which must differ from each other and from "
                "'task'. Give each a `label`."
            )
        return self

    @property
    def mixture_labels(self) -> list[str]:
        return [
            task.label
            or ", ".join([*filter(None, [task.name]), *(f"{key}={value}" for key, value in task.options.items())])[:200]
            or self.name
            for task in self.mixture
        ]

    @property
    def weights(self) -> list[float]:
        """One for each of `list_tasks`."""
        return [task.weight for task in self.mixture] or [1]

    def override_options(self, options: dict[str, Any]) -> Self:
        """Apply `options` to the task, and to every task of a mixture, whose labels stay the same."""
        mixture = [
            task.model_copy(update={"options": merge_tables(task.options, options), "label": label})
            for task, label in zip(self.mixture, self.mixture_labels, strict=True)
        ]
        return self.model_copy(update={"options": merge_tables(self.options, options), "mixture": mixture})

    def select_stage(self, stage: int) -> Self:
        """Return the task of that stage, or of the last if there are fewer, without a curriculum."""
        if not self.curriculum:
            return self
        options = self.curriculum[min(stage, len(self.curriculum) - 1)].options
        return self.override_options(options).model_copy(update={"curriculum": []})

    def list_tasks(self) -> list[Self]:
        """Return the first stage's tasks, each without a mixture."""
        section = self.select_stage(0)
        return [
            section.model_copy(
                update={
                    "name": task.name or self.name,
                    "options": merge_tables(section.options if task.name in (None, self.name) else {}, task.options),
                    "wrappers": self.wrappers if task.wrappers is None else task.wrappers,
                    "mixture": [],
                }
            )
            for task in section.mixture
        ] or [section]

    def allocate_tasks(self, count: int) -> list[int]:
        """Return `count` task indices: one of each first, and then interleaved in proportion to the weights."""
        weights = self.weights
        if len(weights) == 1:
            return [0] * count
        counts, indices = [0] * len(weights), []
        for _ in range(count):
            indices.append(min(range(len(weights)), key=lambda i: (counts[i] > 0) * (counts[i] + 0.5) / weights[i]))
            counts[indices[-1]] += 1
        return indices
