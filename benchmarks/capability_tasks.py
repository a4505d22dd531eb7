"""The time of one step of each capability task, to compare with a run's steps a second."""

import gymnasium as gym
import numpy as np
from measure import describe_hardware
from speed import measure_rate

from vsmm.envs.capabilities.forms import FORMS
from vsmm.envs.capabilities.tasks import TASKS

ENV_COUNT = 64

print(describe_hardware())
for form in FORMS:
    rates = {}
    for name in TASKS:
        env, actions = gym.make_vec(f"vsmm/{name}-v0", ENV_COUNT, form=form), np.zeros(ENV_COUNT, int)
        env.reset(seed=0)
        rates[name] = measure_rate(lambda env=env, actions=actions: env.step(actions), ENV_COUNT, seconds=0.2)
    print(f"{form}: {min(rates.values()):,.0f} ({min(rates, key=rates.get)}) to {max(rates.values()):,.0f} steps/s")
