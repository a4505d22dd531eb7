"""The rules of each task. All arrays have one row per episode.

A query is answered with an action. Answers are independent of each other and of the step, and at all other steps the
mask allows one action, so the last action, the last reward and the time carry no cue.
"""

import numpy as np
from numpy.typing import ArrayLike

from .scripts import (
    ANSWER,
    BLANK,
    CUE,
    KEY,
    KIND,
    OTHER,
    QUERY,
    VALUE,
    Phase,
    draw_permutations,
    make_items,
    shuffle_items,
)

Rng = np.random.Generator


class Task:
    """The sizes of its spaces follow from `max_difficulty`."""

    levels: tuple[int, ...]  # the default difficulties
    min_difficulty = 1
    key_count, value_count, action_count = 0, 4, 4
    pays_at_end = False  # and not at each query
    cue_reward = 0.0  # for the step before each cue; the last step takes it back

    def __init__(self, max_difficulty: int) -> None:
        self.max_difficulty = max_difficulty

    def generate_phases(self, rng: Rng, count: int, difficulty: int) -> list[Phase]:
        raise NotImplementedError

    def get_chance_accuracy(self, difficulty: int) -> float:
        """The fraction of queries that the best policy without memory answers correctly."""
        return 1 / self.action_count

    def compute_masks(self, items: np.ndarray) -> np.ndarray:
        """[episodes, action_count], for each episode's current item."""
        return (items[:, KIND, None] == QUERY) | (np.arange(self.action_count) == 0)

    def check_answers(self, scripts: np.ndarray, actions: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Whether the actions at `times`, which are queries, are correct. `actions` is [episodes, steps]."""
        rows = np.arange(len(times))
        return actions[rows, times] == scripts[rows, times, ANSWER]


def _ask(answers: np.ndarray, first_gap: tuple[int, int] = (1, 3), keys: ArrayLike = -1) -> Phase:
    return Phase(make_items(answers.shape, QUERY, keys, answer=answers), first_gap, gap=(0, 0))


def _show(values: np.ndarray) -> Phase:
    return Phase(make_items(values.shape, CUE, value=values))


class Retention(Task):
    levels = 4, 16, 64

    def generate_phases(self, rng: Rng, count: int, difficulty: int) -> list[Phase]:
        values = rng.integers(self.value_count, size=(count, 1))
        return [_show(values), _ask(values, (difficulty, difficulty + 4))]


class Distractors(Task):
    levels = 4, 16, 64

    def generate_phases(self, rng: Rng, count: int, difficulty: int) -> list[Phase]:
        shape, cue_indices = (count, difficulty + 4), rng.integers(4, size=(count, 1))
        values, kinds = rng.integers(self.value_count, size=shape), rng.choice([BLANK, OTHER], shape)
        np.put_along_axis(kinds, cue_indices, CUE, 1)
        return [
            Phase(make_items(shape, kinds, value=values), gap=(0, 0)),
            _ask(np.take_along_axis(values, cue_indices, 1)),
        ]


class Capacity(Task):
    levels, value_count, action_count = (2, 4, 8), 0, 2

    def __init__(self, max_difficulty: int) -> None:
        super().__init__(max_difficulty)
        self.key_count = 2 * max_difficulty

    def generate_phases(self, rng: Rng, count: int, difficulty: int) -> list[Phase]:
        shape, keys = (count, difficulty), draw_permutations(rng, count, self.key_count)
        shown_keys, other_keys, is_shown = keys[:, :difficulty], keys[:, -difficulty:], rng.integers(2, size=shape)
        cues = shuffle_items(rng, make_items(shape, CUE, shown_keys))
        return [Phase(cues), _ask(is_shown, keys=np.where(is_shown, shown_keys, other_keys))]


class Forwards(Task):
    levels, direction = (2, 4, 8), 1

    def generate_phases(self, rng: Rng, count: int, difficulty: int) -> list[Phase]:
        values = rng.integers(self.value_count, size=(count, difficulty))
        return [_show(values), _ask(values[:, :: self.direction])]


class Backwards(Forwards):
    direction = -1


class Association(Task):
    """Half of the pairs are asked for. The others have the opposite values, so the values alone tell nothing."""

    levels, min_difficulty, value_count, action_count = (2, 6, 12), 2, 2, 2

    def __init__(self, max_difficulty: int) -> None:
        super().__init__(max_difficulty)
        self.key_count = max_difficulty

    def _draw_pairs(self, rng: Rng, count: int, difficulty: int) -> tuple[np.ndarray, np.ndarray, Phase]:
        """Return the keys, their values, and the queries."""
        keys, asked_count = draw_permutations(rng, count, self.key_count)[:, :difficulty], difficulty // 2
        values = rng.integers(2, size=(count, difficulty))
        values[:, -asked_count:] = 1 - values[:, :asked_count]
        return keys, values, _ask(values[:, :asked_count], keys=keys[:, :asked_count])

    def generate_phases(self, rng: Rng, count: int, difficulty: int) -> list[Phase]:
        keys, values, queries = self._draw_pairs(rng, count, difficulty)
        return [Phase(shuffle_items(rng, make_items(keys.shape, CUE, keys, values))), queries]


class Chain(Association):
    """An OTHER item's value is the key of a CUE item."""

    levels = 2, 4, 6

    def __init__(self, max_difficulty: int) -> None:
        super().__init__(max_difficulty)
        self.value_count = max_difficulty

    def generate_phases(self, rng: Rng, count: int, difficulty: int) -> list[Phase]:
        keys, values, queries = self._draw_pairs(rng, count, difficulty)
        links = draw_permutations(rng, count, self.key_count)[:, :difficulty]
        items = np.hstack([make_items(keys.shape, OTHER, keys, links), make_items(keys.shape, CUE, links, values)])
        return [Phase(shuffle_items(rng, items)), queries]


class Updating(Task):
    levels = 2, 8, 24

    def generate_phases(self, rng: Rng, count: int, difficulty: int) -> list[Phase]:
        values = rng.integers(self.value_count, size=(count, difficulty))
        return [_show(values), _ask(values[:, -1:], (1, 8))]


class Counting(Task):
    levels, value_count = (2, 5, 10), 0

    def __init__(self, max_difficulty: int) -> None:
        super().__init__(max_difficulty)
        self.action_count = max_difficulty + 1

    def generate_phases(self, rng: Rng, count: int, difficulty: int) -> list[Phase]:
        totals = rng.integers(difficulty + 1, size=(count, 1))
        kinds = np.where(draw_permutations(rng, count, 2 * difficulty) < totals, CUE, BLANK)
        return [Phase(make_items(kinds.shape, kinds), gap=(0, 0)), _ask(totals)]

    def get_chance_accuracy(self, difficulty: int) -> float:
        return 1 / (difficulty + 1)


class Evidence(Task):
    levels, value_count, action_count = (2, 5, 12), 2, 2

    def generate_phases(self, rng: Rng, count: int, difficulty: int) -> list[Phase]:
        values = rng.integers(2, size=(count, 2 * difficulty + 1))
        return [_show(values), _ask(values.sum(1, keepdims=True) > difficulty)]


class AvoidFailed(Task):
    """A query's key is the highest action that it allows. Any of those that has not been tried is correct."""

    levels, min_difficulty, value_count = (3, 6, 12), 2, 0

    def __init__(self, max_difficulty: int) -> None:
        super().__init__(max_difficulty)
        self.key_count = self.action_count = max_difficulty

    def generate_phases(self, rng: Rng, count: int, difficulty: int) -> list[Phase]:
        return [Phase(make_items((count, difficulty), QUERY, difficulty - 1), gap=(1, 3))]

    def get_chance_accuracy(self, difficulty: int) -> float:
        """The expected number of distinct actions is concave in their probabilities, so uniform choice is best."""
        return 1 - (1 - 1 / difficulty) ** difficulty

    def compute_masks(self, items: np.ndarray) -> np.ndarray:
        return np.arange(self.action_count) <= items[:, KEY, None].clip(min=0)

    def check_answers(self, scripts: np.ndarray, actions: np.ndarray, times: np.ndarray) -> np.ndarray:
        rows = np.arange(len(times))
        is_earlier_query = (scripts[..., KIND] == QUERY) & (np.arange(actions.shape[1]) < times[:, None])
        is_repeated = (is_earlier_query & (actions == actions[rows, times, None])).any(1)
        return ~is_repeated & (actions[rows, times] <= scripts[rows, times, KEY])


class RepeatPaid(Task):
    """An OTHER item offers two actions, as its key and value. A CUE follows the one offer whose choice was paid."""

    levels, key_count, cue_reward = (2, 8, 24), 4, 0.25

    def generate_phases(self, rng: Rng, count: int, difficulty: int) -> list[Phase]:
        shape = count, difficulty
        first, second = draw_permutations(rng, count * difficulty, self.action_count)[:, :2].T.reshape(2, *shape)
        outcomes = np.where(np.arange(difficulty) == rng.integers(difficulty, size=(count, 1)), CUE, BLANK)
        items = np.stack([make_items(shape, OTHER, first, second), make_items(shape, outcomes)], axis=2)
        return [Phase(items.reshape(count, -1, 4), gap=(0, 0)), _ask(np.full((count, 1), -1))]

    def get_chance_accuracy(self, difficulty: int) -> float:
        """The best is to take one action whenever it is offered, and to answer with it."""
        return 2 / self.action_count

    def compute_masks(self, items: np.ndarray) -> np.ndarray:
        is_offered = (items[:, [KEY, VALUE], None] == np.arange(self.action_count)).any(1)
        return np.where(items[:, KIND, None] == OTHER, is_offered, super().compute_masks(items))

    def check_answers(self, scripts: np.ndarray, actions: np.ndarray, times: np.ndarray) -> np.ndarray:
        rows, paid_times = np.arange(len(times)), (scripts[..., KIND] == CUE).argmax(1) - 1
        was_offered = self.compute_masks(scripts[rows, paid_times])[rows, actions[rows, paid_times]]
        return was_offered & (actions[rows, times] == actions[rows, paid_times])


class Credit(Task):
    levels, pays_at_end = (4, 16, 64), True

    def generate_phases(self, rng: Rng, count: int, difficulty: int) -> list[Phase]:
        values = rng.integers(self.value_count, size=(count, 1))
        return [_show(values), _ask(values), Phase(make_items((count, 1), BLANK), (difficulty - 1, difficulty + 3))]


TASKS: dict[str, type[Task]] = {
    task.__name__: task
    for task in (
        Retention,
        Distractors,
        Capacity,
        Forwards,
        Backwards,
        Association,
        Chain,
        Updating,
        Counting,
        Evidence,
        AvoidFailed,
        RepeatPaid,
        Credit,
    )
}
