"""Print the tables of docs/tabular.md and draw its plots: `python benchmarks/tabular_results.py --out docs/images`."""

import argparse
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize_scalar
from scipy.stats import bootstrap

from vsmm.tabular.exact import compute_expected_visits
from vsmm.tabular.plot import draw_curves
from vsmm.tabular.problems import PROBLEMS
from vsmm.tabular.report import summarise_result
from vsmm.tabular.settings import Settings
from vsmm.tabular.training import compute_one_bit_optimum, train
from vsmm.tabular.tuned import TUNED

# From tabular_tune.py, with λ or β held fixed.
VARIANTS = {
    ("load-unload", "SARSA(1)"): Settings(0.014, 0.967, 0.1, 0.023, trace_decay=1.0, replacing=False),
    ("two-loads", "SARSA(1)"): Settings(0.038, 0.985, 0.079, 0.00081, trace_decay=1.0, replacing=False),
    ("two-loads", "VAPS(0)"): Settings(0.0046, 0.935, 0.19, 0.17, beta=0.0),
    ("two-loads", "VAPS(0.25)"): Settings(0.0038, 0.98, 0.74, 0.058, beta=0.25),
    ("two-loads", "VAPS(0.5)"): Settings(0.0038, 0.98, 0.74, 0.058, beta=0.5),
    ("two-loads", "VAPS(0.75)"): Settings(0.01, 0.923, 0.79, 0.055, beta=0.75),
}
# One plausible choice, not tuned: the same α and γ for both, and a lower temperature for SARSA.
UNTUNED = {"vaps": Settings(0.5, 0.9, 1.0, 0.2), "sarsa": Settings(0.5, 0.9, 0.2, 0.1)}
COLUMNS = ["Problem", "Algorithm", "Optimal", "Median", "Mean (95% interval)", "Near optimal", "Success", "CPU s"]


def print_heading(title):
    print(f"\n{title}\n\n| {' | '.join(COLUMNS)} |\n|{' --- |' * len(COLUMNS)}")


def train_and_report(name, label, algorithm, settings, runs, bits=1):
    """Train with seed 0, as `vsmm tabular` does, and print a row."""
    start = time.process_time()
    result = train(PROBLEMS[name], algorithm, [settings] * runs, bits=bits)
    seconds = time.process_time() - start
    summary = summarise_result(result, compute_one_bit_optimum(PROBLEMS[name]))
    rng = np.random.default_rng(0)
    low, high = bootstrap([result.final_lengths], np.mean, method="percentile", rng=rng).confidence_interval
    print(
        f"| `{name}` | {label} | {summary['optimal_length']:g} | {summary['median_length']:.2f} "
        f"| {summary['mean_length']:.2f} ({low:.1f} to {high:.1f}) | {summary['runs_near_optimal']} of {runs} "
        f"| {summary['success_rate']:.1%} | {seconds:.1f} |",
        flush=True,
    )
    return result


def report_problems(runs, output_directory):
    print_heading("Five problems")
    figure = Figure(figsize=(11, 6), layout="constrained")
    *panels, corner = figure.subplots(2, 3).ravel()
    for axes, (name, problem) in zip(panels, PROBLEMS.items(), strict=True):
        results = {a.upper(): train_and_report(name, a.upper(), a, TUNED[name, a], runs) for a in ("vaps", "sarsa")}
        draw_curves(axes, name, results, compute_one_bit_optimum(problem))
    corner.axis("off")
    corner.legend(*panels[0].get_legend_handles_labels(), loc="center")
    figure.savefig(output_directory / "tabular-curves.png", dpi=80)


def report_controls(runs):
    print_heading("Controls")
    train_and_report("load-unload", "VAPS, no bit", "vaps", TUNED["load-unload", "vaps"], runs, bits=0)
    for name in ("load-unload", "two-loads"):
        train_and_report(name, "SARSA(1), tuned", "sarsa", VARIANTS[name, "SARSA(1)"], runs)
        for algorithm, settings in UNTUNED.items():
            train_and_report(name, f"{algorithm.upper()}(1), untuned", algorithm, settings, runs)


def report_memoryless_optimum():
    """Each end of the road has one useful action, which leaves one probability to optimise."""

    def compute_length(right):
        policy = np.array([[0, 1], [1 - right, right], [1, 0]])
        return compute_expected_visits(PROBLEMS["load-unload"], policy, limit=36).sum()

    print(f"\nBest mean length on load-unload without a bit: {minimize_scalar(compute_length, bounds=(0, 1)).fun:.1f}")


def report_beta_sweep(runs, output_directory):
    print_heading("β on two-loads")
    sweep = [s for (_, label), s in VARIANTS.items() if label.startswith("VAPS")] + [TUNED["two-loads", "vaps"]]
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    for axes, settings in zip(figure.subplots(1, len(sweep), sharey=True), sweep, strict=True):
        label = f"VAPS({settings.beta:g})"
        result = train_and_report("two-loads", label, "vaps", settings, runs)
        draw_curves(axes, label, {label: result}, compute_one_bit_optimum(PROBLEMS["two-loads"]))
        axes.set_ylim(0, result.limit + 1)
        axes.label_outer()
    figure.savefig(output_directory / "tabular-beta.png", dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, required=True, help="output directory for tabular-curves.png and tabular-beta.png"
    )
    parser.add_argument("--runs", type=int, default=50)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    report_problems(arguments.runs, arguments.out)
    report_controls(arguments.runs)
    report_memoryless_optimum()
    report_beta_sweep(arguments.runs, arguments.out)


if __name__ == "__main__":
    main()
