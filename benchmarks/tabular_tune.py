"""Tune VAPS and SARSA by one procedure: `python benchmarks/tabular_tune.py [PROBLEM...]`.

Prints the entries of tabular/tuned.py, and of VARIANTS in tabular_results.py. The seeds differ from the reported 0.
"""

import sys
import time
from dataclasses import replace

import numpy as np

from vsmm.tabular.problems import PROBLEMS, find_problem
from vsmm.tabular.settings import Settings
from vsmm.tabular.training import train

SEED = 1000
# Each round: (remaining candidates, new runs per candidate).
WIDE_ROUNDS = [(200, 4), (24, 32), (5, 120)]
LOCAL_ROUNDS = [(40, 20), (5, 100)]


def generate_candidates():
    """The same step sizes, discounts and temperatures for every algorithm and problem."""
    rng = np.random.default_rng(SEED)

    def sample_log_uniform(low, high):
        return float(f"{np.exp(rng.uniform(np.log(low), np.log(high))):.2g}")

    for _ in range(WIDE_ROUNDS[0][0]):
        first = sample_log_uniform(0.003, 3)
        yield Settings(
            step_size=sample_log_uniform(0.003, 2),
            discount=round(1 - sample_log_uniform(0.01, 0.4), 2),
            first_temperature=first,
            last_temperature=sample_log_uniform(first / 100, first),
            trace_decay=float(rng.choice([0, 0.5, 0.8, 0.9, 0.95, 1])),
            replacing=bool(rng.integers(2)),
        )


def generate_neighbours(settings):
    """`settings` and others around it, which may lie outside the first ranges."""
    rng = np.random.default_rng(SEED)

    def perturb_value(value):
        return float(f"{value * rng.lognormal(sigma=0.7):.2g}")

    yield settings
    for _ in range(LOCAL_ROUNDS[0][0] - 1):
        first = perturb_value(settings.first_temperature)
        yield replace(
            settings,
            step_size=perturb_value(settings.step_size),
            discount=round(max(0.3, 1 - perturb_value(1 - settings.discount)), 3),
            first_temperature=first,
            last_temperature=min(first, perturb_value(settings.last_temperature)),
        )


def select_best_settings(problem, algorithm, ranked, rounds, seed):
    """Successive halving on the mean final length. Learning early breaks the many ties at the optimum."""
    for number, (candidate_count, runs) in enumerate(rounds, start=1):
        ranked = ranked[:candidate_count]
        result = train(problem, algorithm, [s for s in ranked for _ in range(runs)], seed=seed + number)
        scores = (result.final_lengths + 0.01 * result.lengths.mean(axis=0)).reshape(candidate_count, runs).mean(axis=1)
        ranked = [ranked[index] for index in np.argsort(scores, kind="stable")]
    return ranked[0]


def refine_settings(problem, algorithm, settings):
    return select_best_settings(problem, algorithm, list(generate_neighbours(settings)), LOCAL_ROUNDS, 2 * SEED)


def tune_settings(problem, algorithm, fixed):
    unused = {"trace_decay": 1.0, "replacing": False} if algorithm == "vaps" else {}
    candidates = [replace(settings, **unused, **fixed) for settings in generate_candidates()]
    return refine_settings(problem, algorithm, select_best_settings(problem, algorithm, candidates, WIDE_ROUNDS, SEED))


def main():
    for name in sys.argv[1:] or PROBLEMS:
        variants = [("vaps", {}), ("sarsa", {})]
        if name in ("load-unload", "two-loads"):
            variants.append(("sarsa", {"trace_decay": 1.0}))
        if name == "two-loads":
            variants += [("vaps", {"beta": beta}) for beta in (0.0, 0.25, 0.5, 0.75)]
        for algorithm, fixed in variants:
            start = time.process_time()
            best = tune_settings(find_problem(name), algorithm, fixed)
            print(f"{name} {algorithm} {fixed}: {best}  # {time.process_time() - start:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
