"""The capabilities of `vsmm benchmark`, and the runs that measure each."""

from typing import NamedTuple

from .tasks import TASKS


class Trial(NamedTuple):
    """One run per seed."""

    training_levels: tuple[int, ...]
    evaluation_levels: tuple[int, ...]


class Capability(NamedTuple):
    task: str
    description: str
    unit: str  # what the difficulty counts
    trials: tuple[Trial, ...]


def _define_capability(task: str, description: str, unit: str, *trials: Trial) -> Capability:
    """By default one run trains on all of the task's levels together."""
    return Capability(task, description, unit, trials or (Trial(TASKS[task].levels, TASKS[task].levels),))


def format_condition_label(method: str, capability_name: str, trial: Trial) -> str:
    suffix = f"-{trial.training_levels[0]}" if len(CAPABILITIES[capability_name].trials) > 1 else ""
    return f"{method}, {capability_name}{suffix}"


def get_variant_name(level: int) -> str:
    return f"difficulty-{level}"


CAPABILITIES = {
    "retention": _define_capability("Retention", "Name one cue after a blank delay.", "steps of delay"),
    "distractors": _define_capability(
        "Distractors", "Name one cue that came among similar items of no use.", "steps of delay"
    ),
    "capacity": _define_capability(
        "Capacity", "Say of each key whether it was among many that were shown.", "keys shown"
    ),
    "order-forwards": _define_capability("Forwards", "Repeat a sequence.", "items"),
    "order-backwards": _define_capability("Backwards", "Repeat a sequence in reverse.", "items"),
    "association": _define_capability("Association", "Give the value that came with a key.", "pairs"),
    "chain": _define_capability("Chain", "Follow a key to a second key, and give that key's value.", "chains"),
    "updating": _define_capability("Updating", "Give only the latest of many values.", "values"),
    "counting": _define_capability("Counting", "Say how many marks appeared.", "largest count"),
    "evidence": _define_capability(
        "Evidence", "Say which of two noisy signals appeared more often.", "signals, as 2n + 1"
    ),
    "avoid-failed": _define_capability(
        "AvoidFailed", "Try every action once, and repeat none that has failed.", "actions"
    ),
    "repeat-paid": _define_capability("RepeatPaid", "Repeat the one earlier action that was paid.", "earlier actions"),
    # Trained together, the short delays would teach the answer for the long ones.
    "credit": _define_capability(
        "Credit",
        "Learn an early answer that is paid only much later.",
        "steps to the reward",
        *(Trial((level,), (level,)) for level in TASKS["Credit"].levels),
    ),
    "generalisation": _define_capability(
        "Distractors",
        "Name a cue among distractors after delays far longer than the 8 steps of training.",
        "steps of delay",
        Trial((2, 4, 8), (16, 64, 256)),
    ),
}
