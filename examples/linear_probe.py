"""Decodes the cue from a trained agent's memory, at each step of the delay: `python examples/linear_probe.py`."""

import tempfile

import numpy as np

from vsmm.analysis.recording import record
from vsmm.launch import Placement, train

settings = {"task": {"name": "distractor", "options": {"length": 6}}, "run": {"stop_at": 0.95}}
with tempfile.TemporaryDirectory() as directory:
    run_dir = train(settings, directory, Placement(serial=True)).run_dir
    steps = record(run_dir, episodes=400)

# The label is which image an episode began with. A task's own state would come from record(..., info_keys=[...]).
first_frames = steps["observations"][steps["episode_steps"] == 0]
labels = np.unique(first_frames, axis=0, return_inverse=True)[1][steps["episode_ids"]]
targets, inputs = np.eye(labels.max() + 1)[labels], np.column_stack([steps["features"], np.ones(len(labels))])

is_training = steps["episode_ids"] % 2 == 0  # split by episode, since the steps of one are not independent
for step in range(steps["episode_steps"].max() + 1):
    training, test = ((steps["episode_steps"] == step) & half for half in (is_training, ~is_training))
    gram = inputs[training].T @ inputs[training] + np.eye(inputs.shape[1])  # ridge regression
    weights = np.linalg.solve(gram, inputs[training].T @ targets[training])
    print(f"step {step}: accuracy {((inputs[test] @ weights).argmax(1) == labels[test]).mean():.2f}")
