"""Small batched tasks that each isolate one capability of a memory. Importing this registers them with Gymnasium."""

import gymnasium as gym

from .tasks import TASKS

for _name in TASKS:
    gym.register(
        f"vsmm/{_name}-v0",
        f"{__name__}.env:SingleCapabilityEnv",
        vector_entry_point=f"{__name__}.env:CapabilityEnv",
        kwargs={"task": _name},
    )
