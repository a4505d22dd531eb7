"""The learner: owns a run, dispatches rollout requests and runs PPO."""
