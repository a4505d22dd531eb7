"""Requirements on the task of a new run. Stored runs are exempt, so that they still load."""

import logging

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper

from ..common.config import TaskSection
from ..common.data.gym_spaces import has_ambiguous_axes
from ..common.data.masks import MASK_KEY
from ..common.data.spaces import Leaf, Spaces
from ..common.errors import InputError
from .stepping.meter import iterate_layers

log = logging.getLogger(__name__)

MAX_POLICY_OUTPUTS = 2**16


def require_trainable(env: gym.Env | VectorEnv, spaces: Spaces, task: TaskSection) -> None:
    layers = list(iterate_layers(env))
    if isinstance(layers[-1], SyncVectorEnv):
        layers += iterate_layers(layers[-1].envs[0])
    for layer in layers:
        # NormalizeObservation and its copies in other libraries keep their running statistics in `obs_rms`.
        if (
            isinstance(layer, gym.Wrapper | VectorWrapper)
            and "obs_rms" in vars(layer)
            and getattr(layer, "update_running_mean", True)
        ):
            raise InputError(
                f"The wrapper {type(layer).__name__} keeps statistics that a run cannot save, so an evaluation or a "
                "loaded agent would get different inputs from training. Remove it: vsmm standardises observations "
                "itself, and saves the statistics with the weights."
            )
    _require_trainable_actions(spaces)
    for leaf in spaces.observation:
        if task.channels is None and has_ambiguous_axes(leaf):
            _report_ambiguous_axes(leaf)
        if leaf.path == (MASK_KEY,) and leaf.size != sum(spaces.discrete_action_sizes):
            log.warning(
                "The observation's %r has %d entries and a mask needs %d, so it is only an input.",
                MASK_KEY,
                leaf.size,
                sum(spaces.discrete_action_sizes),
            )


def _require_trainable_actions(spaces: Spaces) -> None:
    is_too_large = sum(leaf.size for leaf in spaces.action) > MAX_POLICY_OUTPUTS  # avoids seconds of enumeration
    if is_too_large or sum(spaces.discrete_action_sizes) + spaces.continuous_action_size > MAX_POLICY_OUTPUTS:
        raise InputError(
            f"The action space has more than {MAX_POLICY_OUTPUTS:,} values and continuous entries, the limit. "
            "Factor a large choice into several small ones, such as MultiDiscrete([1000, 1000]) for a million."
        )
    for leaf in spaces.action:
        if leaf.kind == "Box" and not leaf.is_bounded:
            raise InputError(
                f"The action{f' {leaf.name!r}' if leaf.path else ''} has no finite bounds, so its scale is unknown. "
                "Give its Box the range of useful actions, such as Box(-60, 60, shape), in the environment or by "
                "setting a wrapper's action_space."
            )


def _report_ambiguous_axes(leaf: Leaf) -> None:
    subject = f"The observation{f' {leaf.name!r}' if leaf.path else ''} of shape {leaf.shape}"
    if len(set(leaf.shape)) > 1:
        raise InputError(f"{subject} may have its channels first or last. Specify --set task.channels=first or last.")
    log.warning("%s is read with its channels last. If they are first, pass --set task.channels=first.", subject)
