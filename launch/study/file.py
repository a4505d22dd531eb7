"""Reading a study file: every named condition, crossed with every point of the grid, over the seeds."""

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from ...common.config import Config, Count, Section, convert_validation_error, merge_tables
from ...common.config.parsing import nest_value, read_toml
from ...common.errors import InputError
from ...common.store.formats import FORMAT
from ...common.store.results import Condition, StudyDir, StudyPlan
from ..configure import configure, get_task_and_method, probe_and_resolve_config
from ..local_definitions import require_importable
from ..released_defaults import get_released_defaults
from ..resources import estimate_required_bytes

MAX_RUNS = 10_000

# Concurrent single-core runs have a higher throughput than one run on all cores.
ONE_CORE = {"run": {"actors": 1, "threads": 1}}


def _expand_seed_count(seeds: Any) -> Any:
    return list(range(seeds)) if type(seeds) is int and 0 < seeds <= MAX_RUNS else seeds


Seeds = Annotated[list[Count], Field(min_length=1), BeforeValidator(_expand_seed_count)]


class ConditionTable(BaseModel, extra="allow", strict=True):
    """Its other keys are settings."""

    seeds: Seeds | None = None


class StudyFile(Section):
    title: str | None = None
    seeds: Seeds
    base: dict[str, Any] = Field(default_factory=dict)
    conditions: dict[str, ConditionTable] = Field(default_factory=dict)
    grid: dict[str, Any] = Field(default_factory=dict)


class Study(NamedTuple):
    plan: StudyPlan
    configs: dict[tuple[str, int], Config]  # by the condition's name and the seed
    bytes_per_run: float  # maximum over the conditions
    max_jobs: int  # concurrent runs that fit in GPU memory


def read_study(path: Path, out: str | Path | None = None) -> Study:
    """Validate every configuration before any run starts. Conditions keep their existing file names in `out`."""
    file = _parse_study_file(path)
    settings_by_label = _expand_conditions(file, path)
    names, conditions, configs, required_bytes = _assign_file_names(list(settings_by_label), out), [], {}, 0.0
    version, max_jobs = _read_format_version(out), MAX_RUNS
    statefulness: dict[str, bool | None] = {}  # by task, since its probe takes up to seconds
    configs_by_label = _configure_conditions(settings_by_label, _apply_recipe(file.base, path), version)
    for label, config in configs_by_label.items():
        name, seeds = names[label], settings_by_label[label][0]
        with _name_condition_in_errors(label):
            condition, task_key = Condition(label=label, name=name, seeds=seeds), config.task.model_dump_json()
            if task_key in statefulness:
                config = config.apply_overrides({"task": {"stateful": statefulness[task_key]}})
            if recorded_config := _find_recorded_config(out, condition):
                config = config.adopt_task_fit(recorded_config)
            config, probe_result = probe_and_resolve_config(config, is_new_run=version == FORMAT)
            statefulness[task_key] = config.task.stateful
            require_importable(config, consumer="A study's processes")
            required_bytes = max(required_bytes, estimate_required_bytes(config, probe_result))
            if config.run.device != "cpu":
                from ..gpu_trial import count_runs_per_gpu

                max_jobs = min(max_jobs, count_runs_per_gpu(config, probe_result.spaces))
            configs |= {(name, seed): config.apply_overrides({"run": {"seed": seed}}) for seed in seeds}
        conditions.append(condition)
    return Study(
        StudyPlan(format=version, title=file.title or path.stem, conditions=conditions),
        configs,
        required_bytes,
        max_jobs,
    )


def _find_recorded_config(out: str | Path | None, condition: Condition) -> Config | None:
    configs = (StudyDir(out).read_config(condition, seed) for seed in condition.seeds) if out is not None else ()
    with suppress(InputError):  # a damaged file is reported when its run is scheduled
        return next(filter(None, configs), None)
    return None


@contextmanager
def _name_condition_in_errors(label: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the condition {label!r}: {error}") from None


def _configure_conditions(
    settings_by_label: dict[str, tuple[list[int], dict[str, Any]]], base: dict[str, Any], version: int
) -> dict[str, Config]:
    """A setting of `base` that applies to some condition is left out of those to which it does not apply."""
    configs = {}
    for label, (_, user_settings) in settings_by_label.items():
        with _name_condition_in_errors(label):
            defaults = get_released_defaults(version, *get_task_and_method(user_settings)[:2])
            configs[label] = configure(ONE_CORE, defaults, user_settings)
            if "seed" in user_settings.get("run", {}):
                raise InputError("run.seed is set by `seeds`. Remove it.")
    unused_keys = set.intersection(*(set(config.inapplicable_keys) for config in configs.values()))
    for label, config in configs.items():
        keys = [key for key in config.inapplicable_keys if key not in unused_keys]
        base_values = {key: base.get(key.partition(".")[0], {}).get(key.partition(".")[2]) for key in keys}
        configs[label] = config.reset_settings(key for key in keys if config.get_value(key) == base_values[key])
    return configs


def _parse_study_file(path: Path) -> StudyFile:
    tables = read_toml(path)
    try:
        return StudyFile.model_validate(tables)
    except ValidationError as error:
        if "seeds" not in tables:
            raise InputError(f"{path} names no seeds. Add `seeds = 5`, or a list, above the first table.") from None
        raise convert_validation_error(error, list(StudyFile.model_fields)) from None


def _expand_conditions(file: StudyFile, path: Path) -> dict[str, tuple[list[int], dict[str, Any]]]:
    """Return each condition's seeds and the file's settings for it, by label."""
    conditions, axes = file.conditions or {"": ConditionTable()}, dict(_iterate_grid_axes(file.grid))
    seeds = {title: table.seeds or file.seeds for title, table in conditions.items()}
    if any(len(set(condition_seeds)) < len(condition_seeds) for condition_seeds in seeds.values()):
        raise InputError(f"{path} lists a seed twice, which would count one run as two.")
    if sum(map(len, seeds.values())) * math.prod(map(len, axes.values())) > MAX_RUNS:
        raise InputError(f"{path} describes more than {MAX_RUNS:,} runs, the limit for one study.")
    settings_by_label = {}
    for title, values in itertools.product(conditions, itertools.product(*axes.values())):
        point = dict(zip(axes, values, strict=True))
        label = (
            ", ".join(filter(None, [title, *(_format_grid_label(key, value) for key, value in point.items())]))
            or "base"
        )
        if label in settings_by_label:
            raise InputError(f"Two conditions are called {label!r}, and would share files. Rename or remove one.")
        tables = [_apply_recipe(table, path) for table in (file.base, conditions[title].model_extra or {})]
        settings_by_label[label] = (
            seeds[title],
            merge_tables(*tables, *(nest_value(key, value) for key, value in point.items())),
        )
    return settings_by_label


def _apply_recipe(table: dict[str, Any], study_path: Path) -> dict[str, Any]:
    """Merge `table` over the settings file named by its `recipe` key, relative to the study file's directory."""
    overrides = dict(table)
    recipe = overrides.pop("recipe", None)
    return overrides if recipe is None else merge_tables(read_toml(study_path.parent / str(recipe)), overrides)


def _read_format_version(out: str | Path | None) -> int:
    if out is not None:
        with suppress(InputError):  # study.json is missing, or is corrupt and about to be replaced
            return StudyDir(out).read_plan().format
    return FORMAT


def _assign_file_names(labels: list[str], out: str | Path | None) -> dict[str, str]:
    """Map each label to its existing name in `out`, else to its ASCII part, with a hash appended on a collision."""
    names = _find_existing_names(labels, StudyDir(out)) if out is not None else {}
    sanitised_names = {label: _sanitise_label(label) for label in labels if label not in names}
    # Some file systems ignore case.
    name_counts = Counter(name.lower() for name in [*names.values(), *sanitised_names.values()])
    for label, name in sanitised_names.items():
        if name_counts[name.lower()] > 1:
            while name_counts[name.lower()]:
                name = _append_hash(name, label)
            name_counts[name.lower()] += 1
        names[label] = name
    return names


def _find_existing_names(labels: list[str], directory: StudyDir) -> dict[str, str]:
    """Names come from study.json, or from the files of a condition that was temporarily removed."""
    files = [*directory.path.glob("runs/*"), *(file.with_suffix("") for file in directory.path.glob("results/*.json"))]
    stems, planned_names = {file.stem for file in files}, {}
    with suppress(InputError):  # study.json is missing, or is corrupt and about to be replaced
        planned_names = {condition.label: condition.name for condition in directory.read_plan().conditions}
    unplanned_names = stems - set(planned_names.values())
    names = {
        label: name for label in labels if (name := _append_hash(_sanitise_label(label), label)) in unplanned_names
    }
    return names | {label: planned_names[label] for label in labels if label in planned_names}


def _sanitise_label(label: str) -> str:
    return re.sub(r"[^\w=+.,-]+", "-", label.replace(", ", ","), flags=re.ASCII).strip(".,-")[:150] or "condition"


def _append_hash(name: str, label: str) -> str:
    return f"{name[:150]}-{hashlib.sha256(f'{name} {label}'.encode()).hexdigest()[:8]}"


def _iterate_grid_axes(grid: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for key, values in grid.items():
        if isinstance(values, dict):
            yield from _iterate_grid_axes(values, f"{prefix}{key}.")
        elif isinstance(values, list) and values:
            yield prefix + key, values
        else:
            raise InputError(
                f"grid.{prefix}{key} must be a list of values to try. A single value belongs under [base]."
            )


def _format_grid_label(key: str, value: Any) -> str:
    return str(value) if key in ("agent.method", "task.name") else f"{key.rpartition('.')[2]}={value}"
