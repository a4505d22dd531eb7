"""Search for a learning rate with Optuna, and give up on trials that lag. `pip install optuna` first."""

import sys

import optuna

from vsmm.launch import Placement, train


def objective(trial):
    def report(metrics):
        if metrics["mean_return"] is not None:
            trial.report(metrics["mean_return"], metrics["step"])
            if trial.should_prune():
                raise optuna.TrialPruned  # the run stops, and Optuna gets the exception

    config = {
        "task": {"name": "distractor"},
        "run": {"steps": 16_000},
        "ppo": {"learning_rate": trial.suggest_float("learning_rate", 1e-6, 1e-2, log=True)},
        "eval": {"every": 0},
    }
    return train(config, placement=Placement(serial=True), callback=report).summary["mean_return"]


if __name__ == "__main__":
    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner(1, n_warmup_steps=8000)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(objective, n_trials=int(sys.argv[1]) if sys.argv[1:] else 10)
    print(f"Best: {study.best_params}, with a return of {study.best_value:.2f}")
