"""Observation deltas. tests/core/test_learner.py compares them with a step-by-step reference."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from vsmm.agent.agent import Agent
from vsmm.agent.deltas import MAX_ENTRIES
from vsmm.agent.policy import Policy
from vsmm.common.data.frames import EMPTY, FrameTable
from vsmm.common.data.gym_spaces import describe_spaces
from vsmm.launch.configure import configure

VECTOR, ENV_INDICES = spaces.Box(-np.inf, np.inf, (2,), np.float64), np.array([0])


def make_policy(observation_space=VECTOR, **agent):
    return Policy(configure({"agent": agent}), describe_spaces(observation_space, spaces.Box(-1, 1, (1,))))


def test_only_agents_with_a_memory_and_a_built_in_encoder_get_the_deltas_of_a_short_continuous_vector():
    assert all(make_policy(method=method).deltas for method in ("recall", "gru", "lstm", "transformer"))
    assert not any(make_policy(method=method).deltas for method in ("memoryless", "vsmm", "guided"))
    assert not make_policy(observation_deltas=False).deltas
    assert not make_policy(encoder="user_plugins:Flat").deltas
    image, long_vector = spaces.Box(0, 255, (12, 12, 3), np.uint8), spaces.Box(0, 1, (MAX_ENTRIES + 1,))
    assert not any(make_policy(space).deltas for space in (image, long_vector, spaces.MultiDiscrete([3, 3])))


@pytest.mark.parametrize(
    ("override", "expected"),
    [({}, [4, 0.5]), ({0: EMPTY}, [4, 0.5]), ({1: EMPTY}, [0, 0]), ({1: 0}, [6, 0.75]), ({0: EMPTY, 1: EMPTY}, [0, 0])],
)
def test_deltas_are_exact_and_follow_an_intervention_on_the_previous_frames_slot(override, expected):
    policy, table, deltas = make_policy(capacity=4), FrameTable(), []
    policy.deltas.register_forward_pre_hook(lambda _, arguments: deltas.append(arguments[1][0].tolist()))
    (agent := Agent(policy, table, None)).add_envs(1)
    frames = [np.int32([table.add([1e9 + np.array(values)])]) for values in ([1, 0], [3, 0.25], [7, 0.75])]
    for frame in frames[:2]:
        agent.advance(agent.decide(ENV_INDICES, frame), np.zeros(1))
    slot_override = agent.slot_frame_indices.copy()
    slot_override[0, list(override)] = list(override.values())
    agent.advance(agent.decide(ENV_INDICES, frames[2], slot_override=slot_override), np.zeros(1))
    agent.decide(ENV_INDICES, frames[0])
    agent.reset(ENV_INDICES)
    agent.decide(ENV_INDICES, frames[1])
    assert deltas == [[0, 0], [2, 0.25], expected, [-6, -0.75], [0, 0]]


def test_deltas_beyond_the_range_of_float32_give_finite_inputs():
    layer, values = make_policy().deltas, torch.tensor([[1e300, 0], [-1e300, 1]], dtype=torch.float64)
    entries = layer.select_entries(values)
    layer.moments.observe(deltas := layer.compute_deltas(entries, entries.flip(0)))
    assert layer(torch.zeros(2, 64), deltas).isfinite().all()
