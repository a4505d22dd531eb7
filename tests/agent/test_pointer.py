"""The pointer and joint actions. tests/core/test_learner.py compares both with a step-by-step reference."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import train_serially

from vsmm.agent import ReaderOutput, SlotReader, check_plugin
from vsmm.agent.core import CoreOutput
from vsmm.agent.policy import Policy
from vsmm.analysis.evaluation import evaluate
from vsmm.common.data.gym_spaces import describe_spaces
from vsmm.common.errors import InputError
from vsmm.launch.configure import configure


class VisitCells(gym.Env):
    """Pays for each cell of a grid once. The observation is constant."""

    observation_space, action_space = spaces.Discrete(1), spaces.MultiDiscrete([4, 6])

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return 0, {}

    def step(self, action):
        is_new = tuple(action) not in self.actions
        self.actions.append(tuple(action))
        return 0, is_new / 24, len(self.actions) == 24, False, {}


gym.register("VisitCells-v0", VisitCells)


def make_policy(action_space, **options):
    return Policy(configure({"agent": {"options": options}}), describe_spaces(spaces.Discrete(2), action_space))


def test_recall_soon_learns_to_repeat_no_combination_of_action_entries(tmp_path):
    settings = {"task": {"name": "VisitCells-v0"}, "run": {"steps": 30_000, "device": "cpu"}, "eval": {"every": 0}}
    assert evaluate(train_serially(tmp_path / "run", settings).run_dir, 50)["mean_return"] > 0.93  # 0.64 by chance


@pytest.mark.parametrize("action_space", [spaces.Box(-1, 1), spaces.MultiDiscrete([16, 16]), spaces.MultiBinary(70)])
def test_there_is_no_pointer_without_discrete_actions_or_with_too_many(action_space):
    policy = make_policy(action_space)
    assert policy.core.reader.pointer is None and policy.heads.joint is None


def test_without_the_pointer_action_entries_are_independent():
    assert make_policy(spaces.MultiDiscrete([15, 17])).heads.joint.count == 255
    assert make_policy(spaces.MultiDiscrete([15, 17]), pointer=False).heads.joint is None


def test_sampled_joint_actions_obey_the_masks_and_have_the_evaluated_probabilities():
    heads, row_count = make_policy(spaces.MultiDiscrete([2, 3])).heads, 20_000
    joint_logits = torch.tensor([1.0, 9, 2, 3, 9, 4]).log().expand(row_count, -1)
    outputs = heads(CoreOutput(torch.zeros(row_count, 128), joint_logits=joint_logits)).detach()
    masks = torch.tensor([True, True, True, False, True]).expand(row_count, -1)
    actions, _ = heads.select_actions(outputs, masks, np.random.default_rng(0))
    values, indices, counts = np.unique(actions.numpy(), axis=0, return_index=True, return_counts=True)
    log_probs = heads.evaluate_actions(outputs, masks, actions, torch.zeros(row_count)).log_probs
    assert values.tolist() == [[0, 0], [0, 2], [1, 0], [1, 2]]
    assert log_probs[indices].exp().tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4])
    assert counts / row_count == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.01)


def test_check_plugin_passes_the_action_count_and_checks_the_joint_logits():
    class Pointer(SlotReader):
        has_joint_logits, output_size = True, 64

        def __init__(self, embedding_size, joint_action_count, extra_count=0):
            super().__init__()
            self.actions = torch.arange(joint_action_count + extra_count)

        def forward(self, inputs, slots, attention_mask, context):
            slot_actions = (slots.joint_actions[..., None] == self.actions).float()
            return ReaderOutput(inputs, joint_logits=-attention_mask.float() @ slot_actions)

    check_plugin(Pointer)
    with pytest.raises(InputError, match="joint_logits"):
        check_plugin(Pointer, extra_count=1)
