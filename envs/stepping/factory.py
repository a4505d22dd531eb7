"""Selecting the kind of pool for a task."""

from ...common.config import Config
from ...common.data.spaces import Spaces
from .instance_pool import InstancePool
from .pool import Pool
from .vector_pool import VectorPool


def make_pool(
    config: Config, expected_spaces: Spaces | None = None, max_length: int | None = None, checks_mask_order: bool = True
) -> Pool:
    return (VectorPool if config.task.vector else InstancePool)(config, expected_spaces, max_length, checks_mask_order)
