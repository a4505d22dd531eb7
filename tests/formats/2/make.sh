#!/bin/sh
# How the files beside this one were made, by the release with format 2. They are never made again.
set -eu
TINY="--set agent.embedding=8 --set agent.hidden=16 --set batch.segments=2 --set batch.steps=16 --set eval.every=4096
      --set run.precision=float32 --actors 1"

vsmm train $TINY --run-dir recall --task distractor --option length=2 --option rate=0.0 --stop-at 0.95
vsmm train $TINY --run-dir continuous --serial --steps 8192 --task Pendulum-v1 --option max_episode_steps=8
vsmm train $TINY --run-dir gru --serial --steps 2048 --task Blackjack-v1 --method gru
for run in recall continuous gru; do
    vsmm eval $run --json --greedy --episodes 32 >$run.eval.json
    vsmm eval $run --json --greedy --episodes 32 --checkpoint best >$run.best.eval.json
done

vsmm study study.toml --out study --jobs 1 || true # one condition fails on purpose
vsmm report study >study.table.md
# To stay small: one unfinished run of the study's is kept, and each run's newest and best checkpoints.
rm -r study/report study/results/gru.1.json study/runs/recall.* study/runs/diverging.* study/runs/gru.0
for run in recall continuous gru study/runs/gru.1; do
    ls $run/checkpoints/step-* | head -n -1 | xargs -r rm
done
