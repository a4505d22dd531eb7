"""`vsmm tabular`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer


def tabular(
    problem: Annotated[
        str, typer.Option(help="load-unload-3, load-unload, two-loads, maze or baird-moore.")
    ] = "load-unload",
    algorithm: Annotated[str, typer.Option(help="vaps or sarsa.")] = "vaps",
    runs: Annotated[int, typer.Option(min=1, max=10_000, help="Independent runs.")] = 50,
    trials: Annotated[int, typer.Option(min=1, help="Trials in each run.")] = 1000,
    bits: Annotated[int, typer.Option(min=0, max=6, help="Memory bits.")] = 1,
    seed: Annotated[int, typer.Option(min=0, help="Seed of all the runs together.")] = 0,
    step_size: Annotated[float | None, typer.Option(help="α in trial n is this + 1 / (10 n).")] = None,
    discount: Annotated[float | None, typer.Option(help="γ, applied to moves only.")] = None,
    first_temperature: Annotated[float | None, typer.Option(help="Temperature of the first trial.")] = None,
    last_temperature: Annotated[float | None, typer.Option(help="Temperature of the last trial.")] = None,
    beta: Annotated[float | None, typer.Option(help="VAPS's β: 1 is policy search, 0 the SARSA error alone.")] = None,
    trace_decay: Annotated[float | None, typer.Option(help="SARSA's λ.")] = None,
    replacing: Annotated[bool | None, typer.Option("--replacing/--accumulating", help="SARSA's trace type.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="The plot: .png, .svg or .pdf. By default a new tabular-PROBLEM-ALGORITHM.png.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Learn to use memory bits on a small problem, with VAPS or SARSA.

    Prints the median run's policy and plots the learning curves. Omitted settings take the values tuned
    for the problem and algorithm.
    """
    from ..tabular import plot, report
    from ..tabular.problems import find_problem
    from ..tabular.training import compute_one_bit_optimum, train
    from ..tabular.tuned import tuned

    settings = tuned(
        problem,
        algorithm,
        step_size=step_size,
        discount=discount,
        first_temperature=first_temperature,
        last_temperature=last_temperature,
        beta=beta,
        trace_decay=trace_decay,
        replacing=replacing,
    )
    if out is not None:
        plot.check_destination(out)
    tables = find_problem(problem)
    result = train(tables, algorithm, [settings] * runs, bits=bits, trials=trials, seed=seed)
    optimum, median_run = compute_one_bit_optimum(tables), report.find_median_run(result)
    out = out or plot.find_unused_path(f"tabular-{problem}-{algorithm}")
    plot.save_curves(out, problem, {algorithm.upper(): result}, optimum)
    summary = {
        "problem": problem,
        "algorithm": algorithm,
        "runs": runs,
        "trials": trials,
        "bits": bits,
        "seed": seed,
        "settings": asdict(settings),
        **report.summarise_result(result, optimum),
        "median_run": median_run,
        "policy": report.format_policy_rows(result, median_run),
        "plot": str(out),
    }
    print(json.dumps(summary) if as_json else _format_summary(summary))


def _format_summary(summary: dict[str, Any]) -> str:
    lines = [
        "{algorithm} on {problem}: runs {runs}, trials {trials}, bits {bits}",
        "Final trial length: median {median_length:.2f}, mean {mean_length:.2f} "
        "(optimal with one bit: {optimal_length:g}; a failed trial counts as {step_limit})",
        "Runs within one step of optimal: {runs_near_optimal} of {runs}",
    ]
    if summary["overflowed_runs"]:
        lines.append("Runs whose values overflowed: {overflowed_runs}. Lower --step-size.")
    parts = ["\n".join(lines).format_map(summary)]
    if summary["policy"]:
        parts.append(
            "Policy of the median run, where it goes:\n" + _format_policy_table(summary["policy"], summary["bits"])
        )
    return "\n\n".join([*parts, f"Learning curves: {summary['plot']}"])


def _format_policy_table(policy: list[dict[str, Any]], bits: int) -> str:
    rows = [["sees, memory" if bits else "sees", "does", "visits", *policy[0]["probabilities"]]]
    for row in policy:
        probabilities = (f"{probability:.0%}" for probability in row["probabilities"].values())
        rows.append([row["observation"], row["action"], f"{row['visits']:.2f}", *probabilities])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    )
