#!/bin/sh
# How the files beside this one were made, by the release with format 1. They are never made again.
set -eu
TINY="--task distractor --option length=2 --option rate=0.0 --set agent.embedding=8 --set agent.hidden=16
      --set batch.segments=2 --set batch.steps=16 --set eval.every=4096 --actors 1"

vsmm train $TINY --run-dir guided --stop-at 0.95 --set eval.variants.longer.length=5
vsmm train $TINY --run-dir lstm --serial --steps 2048 --method lstm
vsmm train $TINY --run-dir autoencoder --serial --steps 2048 --method vsmm-autoencoder --capacity 2
vsmm train $TINY --run-dir rarer --serial --steps 2048 --method rarer --set novelty.source=phash
vsmm train $TINY --run-dir readers --serial --steps 2048 --capacity 3 --set agent.encoder=pooled --set agent.readers=2 \
    --set agent.clock=4 --set ppo.inverse=0.5 --set novelty.source=surprise
for run in guided lstm autoencoder rarer readers; do
    vsmm eval $run --json --greedy --episodes 32 >$run.eval.json
done

vsmm study study.toml --out study --jobs 1 || true # one condition fails on purpose
vsmm report study >study.table.md
# To stay small: one unfinished run of the study's is kept, and each run's newest checkpoint.
rm -r study/report study/results/memoryless.1.json study/runs/guided.* study/runs/diverging.* study/runs/memoryless.0
rm -f */checkpoints/step-0000000000000.safetensors study/runs/*/checkpoints/step-0000000000000.safetensors

# mortar_study is that release's studies/results/thesis-mortar, with two of its results.
