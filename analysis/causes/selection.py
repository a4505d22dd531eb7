"""Chooses the decisions of an episode that are worth explaining. Both functions return a row for each episode."""

import numpy as np
import torch

from ...agent.counterfactuals import FRAMES
from ...agent.previous import PREVIOUS_INPUTS
from .decisions import compute_effects
from .traces import Traces

STATE_SWAP_COUNT = 5  # with two cues, all swaps bring the same cue at 1 step in 32
MAX_SCANNED_STEPS = 64  # of an episode
TOLERANCE = 0.1  # a later decision is preferred if its effect is within this of the largest


def find_last_decisions(traces: Traces) -> np.ndarray:
    """The last step with a choice of actions, or the first step if there is none."""
    rows = np.arange(len(traces.has_choice))
    return np.maximum(traces.first_rows, np.maximum.reduceat(rows * traces.has_choice, traces.first_rows))


def find_key_decisions(traces: Traces, seed: int) -> np.ndarray:
    """The step whose action changes most if the agent gets the memory of another episode at the same step."""
    agent, columns, rng = traces.agent, traces.columns, np.random.default_rng(seed)
    last_rows, effects = find_last_decisions(traces), np.zeros(len(traces.has_choice))
    is_scanned = np.zeros_like(traces.has_choice)
    for episode in range(len(last_rows)):
        rows = traces.list_episode_rows(episode)
        rows = rows[traces.has_choice[rows]]
        is_scanned[rows[:: -max(1, -(-len(rows) // MAX_SCANNED_STEPS))]] = True
    for rows, decision in traces.replay(last_rows):
        if len(indices := np.flatnonzero(is_scanned[rows])) and len(rows) > 1:
            rows, env_indices = rows[indices], decision.env_indices
            own_state, masks = agent.get_state(env_indices[indices]), columns["masks"][rows]
            own_outputs = decision.output.outputs[torch.from_numpy(indices)]
            for offset in 1 + rng.permutation(len(env_indices) - 1)[:STATE_SWAP_COUNT]:
                state = {
                    name: torch.from_numpy(own_state[name] if name == PREVIOUS_INPUTS else values)
                    for name, values in agent.get_state(env_indices[indices - offset]).items()
                }
                outputs = agent.run_policy(state, columns[FRAMES][rows], masks).outputs
                effects[rows] = np.maximum(
                    effects[rows], compute_effects(traces.policy.heads, own_outputs, outputs, masks)
                )
    is_key = effects >= np.maximum.reduceat(effects, traces.first_rows)[columns["episodes"]] - TOLERANCE
    key_rows = np.maximum.reduceat(np.arange(len(effects)) * (is_key & is_scanned), traces.first_rows)
    return np.maximum(traces.first_rows, key_rows)
