"""Many independent runs of one algorithm on one problem, advanced together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..common.errors import InputError, make_unknown_name_error
from . import sarsa, vaps
from .arrays import Flags, Floats, Indices
from .bits import add_memory_bits
from .boltzmann import compute_probabilities, compute_temperatures, make_action_sampler
from .exact import optimal_length
from .problems import Problem
from .settings import Parameters, Settings, make_parameter_columns
from .trial import Trial

ALGORITHMS = {"vaps": vaps.learn, "sarsa": sarsa.learn}
FINAL_TRIALS = 100
INITIAL_RANGE = 0.01
MAX_TRIALS = 20_000_000


@dataclass(frozen=True, eq=False)
class Result:
    problem: Problem  # with its bits
    limit: int
    steps: Indices  # [trials, runs]
    moves: Indices  # [trials, runs]
    succeeded: Flags  # [trials, runs]
    policy: Floats  # [runs, observations, actions], at the last temperature; NaN where the values overflowed

    @property
    def lengths(self) -> Indices:
        """[trials, runs]. A failed trial counts as the limit, so that a fast failure does not score well."""
        return np.where(self.succeeded, self.steps, self.limit)

    @property
    def final_lengths(self) -> Floats:
        return average_final_trials(self.lengths)


def average_final_trials(by_trial: Indices | Flags) -> Floats:
    """[runs]: the mean over each run's last trials."""
    return by_trial[-FINAL_TRIALS:].mean(axis=0)


def compute_one_bit_optimum(problem: Problem) -> float:
    """Return the reference length for any number of bits, since the optimum's search is exponential in that number."""
    length = optimal_length(add_memory_bits(problem, 1))
    if length is None:
        raise InputError("No deterministic policy with one bit solves this problem: pass a step limit.")
    return length


def train(
    problem: Problem,
    algorithm: str,
    settings: Sequence[Settings],
    *,
    bits: int = 1,
    trials: int = 1000,
    seed: int = 0,
    limit: int | None = None,
) -> Result:
    """Train one run for each entry of `settings`. By default a trial may take four times the optimal length."""
    if algorithm not in ALGORITHMS:
        raise make_unknown_name_error("algorithm", algorithm, ALGORITHMS)
    limit = math.ceil(4 * compute_one_bit_optimum(problem)) if limit is None else limit
    for name, value, minimum in [
        ("number of runs", len(settings), 1),
        ("number of trials", trials, 1),
        ("number of bits", bits, 0),
        ("seed", seed, 0),
        ("step limit", limit, 1),
    ]:
        if value < minimum:
            raise InputError(f"The {name} must be at least {minimum}, not {value}.")
    if len(settings) * trials > MAX_TRIALS:
        raise InputError(f"Runs × trials must be at most {MAX_TRIALS:,}, since every trial's length is stored.")

    problem, runs, rng = add_memory_bits(problem, bits), len(settings), np.random.default_rng(seed)
    constants = make_parameter_columns(settings)
    step_size = constants.pop("step_size")
    schedule = compute_temperatures(constants.pop("first_temperature"), constants.pop("last_temperature"), trials)
    q = rng.uniform(-INITIAL_RANGE, INITIAL_RANGE, (runs, len(problem.observation_names), len(problem.action_names)))
    outcomes = []
    # Too large a step size makes a run's values overflow. Its policy becomes NaN, and the other runs continue.
    with np.errstate(over="ignore", invalid="ignore"):
        for number, temperature in enumerate(schedule, start=1):
            trial = Trial(problem, rng.choice(problem.starts, runs), limit)
            parameters = Parameters(step_size + 1 / (10 * number), temperature, **constants)
            ALGORITHMS[algorithm](q, trial, make_action_sampler(temperature, rng), parameters)
            outcomes.append((trial.steps, trial.moves, trial.succeeded))
        policy = compute_probabilities(q, schedule[-1][:, None, None])
    steps, moves, succeeded = (np.array(column) for column in zip(*outcomes, strict=True))
    return Result(problem, limit, steps, moves, succeeded, policy)
