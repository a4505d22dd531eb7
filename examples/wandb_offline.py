"""Log a run to Weights & Biases, in ./wandb, for `wandb sync` to upload later. `pip install wandb` first."""

import wandb

from vsmm.launch import train

config = {"task": {"name": "distractor"}, "run": {"steps": 20_000}}

if __name__ == "__main__":
    with wandb.init(project="vsmm", config=config, mode="offline") as run:
        result = train(config, callback=lambda metrics: run.log(metrics, step=metrics["step"]))
        run.summary.update(result.summary)
