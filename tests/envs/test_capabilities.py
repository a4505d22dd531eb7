"""The capability tasks' scores, proven with scripted policies that see only what an agent sees."""

from collections import defaultdict
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from vsmm.common.errors import InputError
from vsmm.envs.capabilities.env import CapabilityEnv
from vsmm.envs.capabilities.forms import POSITION_COUNT, ImageForm
from vsmm.envs.capabilities.scripts import BLANK, CUE, OTHER, QUERY
from vsmm.envs.capabilities.tasks import TASKS

parametrize_task = pytest.mark.parametrize("task", TASKS)


class Step(NamedTuple):
    kind: int
    key: int | None
    value: int | None
    position: int | None
    action: int | None = None
    reward: float = 0.0


def decode_vector(vector, key_count):
    if not len(indices := np.flatnonzero(vector).tolist()):
        return Step(BLANK, None, None, None)
    position, kind = divmod(indices[0], size := len(vector) // POSITION_COUNT)
    others = [index % size - QUERY for index in indices[1:]]
    key = next((index for index in others if index < key_count), None)
    return Step(kind + 1, key, next((index - key_count for index in others if index >= key_count), None), position)


def play_episodes(task, difficulty, policy, count, seed=0):
    """Return each row's second episode. `policy` gets the episode's earlier steps, the current one and its mask."""
    env = gym.make_vec(f"vsmm/{task}-v0", count, difficulty=difficulty)
    key_count, (vectors, info) = TASKS[task](difficulty).key_count, env.reset(seed=seed)
    episodes, phases = [[] for _ in range(count)], np.zeros(count, int)  # first episode, reset, second episode, done
    while phases.min() < 3:
        rows, actions = np.flatnonzero(phases == 2), np.zeros(count, int)
        steps = [decode_vector(vectors[row], key_count) for row in rows]
        for row, step in zip(rows, steps, strict=True):
            mask = info["action_mask"][row]
            actions[row] = policy(episodes[row], step, mask) if mask[1:].any() else 0
            assert mask[actions[row]]
        vectors, rewards, terminated, truncated, info = env.step(actions)
        for row, step in zip(rows, steps, strict=True):
            episodes[row].append(step._replace(action=actions[row], reward=rewards[row]))
        assert not truncated.any() and not rewards[phases == 1].any()
        phases += terminated | (phases == 1)
    return episodes


def get_returns(episodes):
    return np.array([sum(step.reward for step in steps) for steps in episodes])


def make_optimal_policy(task):
    def act(steps, step, mask):
        if step.kind == OTHER:
            return step.value
        cues, queries = ([earlier for earlier in steps if earlier.kind == kind] for kind in (CUE, QUERY))
        values, values_by_key = [cue.value for cue in cues], {cue.key: cue.value for cue in cues}
        rules = {
            "Capacity": lambda: step.key in values_by_key,
            "Forwards": lambda: values[len(queries)],
            "Backwards": lambda: values[-1 - len(queries)],
            "Association": lambda: values_by_key[step.key],
            "Chain": lambda: values_by_key[{link.key: link.value for link in steps if link.kind == OTHER}[step.key]],
            "Counting": lambda: len(cues),
            "Evidence": lambda: 2 * sum(values) > len(values),
            "AvoidFailed": lambda: max(set(np.flatnonzero(mask)) - {query.action for query in queries}),
            "RepeatPaid": lambda: next(earlier.action for earlier in steps if earlier.reward > 0),
        }
        return int(rules.get(task, lambda: values[-1])())

    return act


@parametrize_task
def test_the_optimal_policy_scores_1_at_any_difficulty(task):
    for difficulty in (TASKS[task].min_difficulty, 3, 70):
        episodes = play_episodes(task, difficulty, make_optimal_policy(task), 12)
        assert get_returns(episodes) == pytest.approx(1)


@parametrize_task
def test_a_policy_without_memory_scores_0_even_with_the_last_action_the_last_reward_and_the_time(task):
    rng, difficulty = np.random.default_rng(0), TASKS[task].levels[0]

    def act_without_memory(steps, step, mask):
        allowed = np.flatnonzero(mask)
        return allowed[0] if task == "RepeatPaid" else allowed[rng.integers(len(allowed))]

    def act_at_random(steps, step, mask):
        return rng.integers(mask.sum()) if step.kind == QUERY else act_without_memory(steps, step, mask)

    def describe_inputs(steps, step):
        return (step.key, step.position), (steps[-1].action, steps[-1].reward), len(steps)

    episodes = play_episodes(task, difficulty, act_without_memory, 1000)
    assert abs(get_returns(episodes).mean()) < 0.08
    first_items = [
        next((time, step.position) for time, step in enumerate(steps) if step.kind)
        for steps in episodes
        if any(step.kind for step in steps)
    ]
    times, positions = map(set, zip(*first_items, strict=True))
    assert 0 not in times and len(times) >= 8 and len(positions) == POSITION_COUNT
    assert all(step.action == 0 for steps in episodes for step in steps if step.kind in (BLANK, CUE))

    # No answer is significantly better than chance for any value of any of those inputs.
    outcomes = defaultdict(list)
    for steps in play_episodes(task, difficulty, act_at_random, 1000, seed=1):
        for time in (time for time, step in enumerate(steps) if step.kind == QUERY):
            reward = steps[-1 if task == "Credit" else time].reward + TASKS[task].cue_reward
            for inputs in enumerate(describe_inputs(steps[:time], steps[time])):
                outcomes[inputs].append((steps[time].action, reward > 0))
    for rows in map(np.array, outcomes.values()):
        # Whether an action is new depends on the time, but alike for all actions.
        chance = rows[:, 1].mean() if task == "AvoidFailed" else TASKS[task](difficulty).get_chance_accuracy(difficulty)
        for correct in (rows[rows[:, 0] == action, 1] for action in set(rows[:, 0])):
            assert correct.sum() <= chance * len(correct) + 2 * len(correct) ** 0.5


@parametrize_task
def test_the_image_form_never_repeats_and_is_a_valid_single_environment(task):
    check_env(gym.make(f"vsmm/{task}-v0", form="images").unwrapped, skip_render_check=True)
    env = gym.make_vec(f"vsmm/{task}-v0", 8, form="images")
    env.reset(seed=0)
    images = np.concatenate([env.step(np.zeros(8, int))[0] for _ in range(30)])
    assert len({image.tobytes() for image in images}) == len(images) and images.max() > 200


def test_an_image_shows_each_item_differently_at_many_positions():
    rng, form = np.random.default_rng(0), ImageForm(TASKS["Chain"](9))
    items = np.array(
        [(kind, key, value, -1) for kind in (CUE, OTHER, QUERY) for key in range(-1, 9) for value in range(-1, 9)]
    )
    glyphs, corners = set(), set()
    for image in form.render_items(items, rng) > 127:
        pixels = np.argwhere(image)
        corners.add(corner := (*pixels[0, :2], 0))
        glyphs.add((pixels - corner).tobytes())
    assert len(glyphs) == len(items) and len(corners) > 30


@pytest.mark.parametrize(
    "options", [{"difficulty": 1}, {"difficulty": 2.5}, {"difficulty": []}, {"max_difficulty": 4}, {"form": "text"}]
)
def test_an_invalid_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        CapabilityEnv(1, "Association", **options)
