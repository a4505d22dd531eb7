"""PufferLib's trainer with its LSTM. Arguments: threads, and worker processes for the environments, or 0."""

import sys

import without_torchscript  # noqa: F401

# isort: split
import pufferlib.emulation
import pufferlib.models
import pufferlib.pufferl
import pufferlib.vector
import torch
from shared import CONFIG, ENVS, Features, make_batched_task, make_task

THREADS, WORKERS = map(int, sys.argv[1:])


class Policy(torch.nn.Module):
    is_continuous = False

    def __init__(self, envs):
        super().__init__()
        hidden = CONFIG.agent.hidden
        self.features = Features(envs.single_observation_space, 0)
        self.decoder = torch.nn.Sequential(torch.nn.Linear(hidden, hidden), torch.nn.ReLU())
        self.actor, self.value = torch.nn.Linear(hidden, envs.single_action_space.n), torch.nn.Linear(hidden, 1)

    def encode_observations(self, observations, state=None):
        return self.features(observations)

    def decode_actions(self, hidden):
        hidden = self.decoder(hidden)
        return self.actor(hidden), self.value(hidden)


class BatchedTask(pufferlib.PufferEnv):
    def __init__(self, buf=None, seed=0):
        self.num_agents = self.agents_per_batch = ENVS // (WORKERS or 1)
        self.env = make_batched_task(self.num_agents, seed or 0)
        self.single_observation_space = self.env.single_observation_space
        self.single_action_space = self.env.single_action_space
        super().__init__(buf)

    def reset(self, seed=None):
        self.observations[:] = self.env.reset()[0]
        return self.observations, []

    def step(self, actions):
        self.observations[:], self.rewards[:], self.terminals[:], self.truncations[:], _ = self.env.step(actions)
        return self.observations, self.rewards, self.terminals, self.truncations, []


def make_puffer_env(buf=None, seed=0):
    return pufferlib.emulation.GymnasiumPufferEnv(make_task(), buf=buf, seed=seed)


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    make_env, count = (BatchedTask, WORKERS or 1) if CONFIG.task.vector else (make_puffer_env, ENVS)
    workers = {"backend": "Multiprocessing", "num_workers": WORKERS, "batch_size": count // WORKERS} if WORKERS else {}
    backend = "PufferEnv" if CONFIG.task.vector else "Serial"
    envs = pufferlib.vector.make(make_env, num_envs=count, **{"backend": backend} | workers)
    policy = pufferlib.models.LSTMWrapper(envs, Policy(envs), CONFIG.agent.embedding, CONFIG.agent.hidden)
    del sys.argv[1:]  # or load_config would parse them
    settings = pufferlib.pufferl.load_config("default")["train"] | {
        "env": "task",
        "device": "cpu",
        "optimizer": "adam",
        "use_rnn": True,
        "total_timesteps": 10**9,
        "learning_rate": CONFIG.ppo.learning_rate,
        "update_epochs": CONFIG.ppo.epochs,
        "bptt_horizon": CONFIG.batch.steps,
        "minibatch_size": CONFIG.batch.size // CONFIG.ppo.minibatches,
    }
    trainer = pufferlib.pufferl.PuffeRL(settings, envs, policy)
    trainer.print_dashboard = lambda *_, **__: None
    while True:
        trainer.evaluate()
        trainer.train()
