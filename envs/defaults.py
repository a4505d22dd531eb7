"""Overrides of the general defaults in common/config/__init__.py: a task's options and a method's settings."""

from typing import Any

from ..common.config import merge_tables
from ..common.config.methods import find_method
from .tasks import TASKS
from .vector_tasks import has_only_vector_form


def get_default_settings(task: str, method: str, options: dict[str, Any], is_vector: bool = False) -> dict[str, Any]:
    """`options` are the user's task options, which determine the evaluation variants. `is_vector` is `task.vector`."""
    task_options = TASKS[task][1] if task in TASKS else {}
    layers: list[dict[str, Any]] = [{"task": {"options": task_options}}]
    size = (task_options | options).get("size")
    if "size" in task_options and isinstance(size, int | float) and size + 10 <= 1001:
        layers.append({"eval": {"variants": {"longer": {"size": int(size) + 10}}}})
    if method_spec := find_method(method):
        layers += [{"novelty": {"source": method_spec.sources[0]}}, dict(method_spec.defaults)]
    if is_vector or has_only_vector_form(task):
        layers.append({"task": {"vector": True}, "batch": {"stagger": False}})
    return merge_tables(*layers)
