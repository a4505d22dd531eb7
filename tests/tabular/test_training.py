import numpy as np
import pytest

from vsmm.tabular.problems import PROBLEMS
from vsmm.tabular.report import find_median_run, format_policy_rows, summarise_result
from vsmm.tabular.training import train
from vsmm.tabular.tuned import tuned


def train_tuned(name, algorithm, runs=20, **options):
    return train(PROBLEMS[name], algorithm, [tuned(name, algorithm)] * runs, **options)


@pytest.mark.parametrize("algorithm", ["vaps", "sarsa"])
def test_the_median_run_learns_to_use_its_bit(algorithm):
    result = train_tuned("load-unload", algorithm)
    assert 8 <= np.median(result.final_lengths) <= 10
    action_by_observation = {
        row["observation"]: row["action"] for row in format_policy_rows(result, find_median_run(result))
    }
    assert {action_by_observation["road, 0"], action_by_observation["road, 1"]} == {"left", "right"}


def test_no_run_learns_without_a_bit():
    assert train_tuned("load-unload", "vaps", bits=0, trials=300).final_lengths.min() > 20


def test_a_wrong_delivery_counts_as_the_step_limit():
    result = train_tuned("two-loads", "vaps", runs=200, trials=20)
    is_wrong_delivery = ~result.succeeded & (result.steps < result.limit)
    assert is_wrong_delivery.any()
    assert (result.lengths[is_wrong_delivery] == 36).all()


def test_the_seed_determines_the_result():
    first, same_seed, other_seed = (train_tuned("maze", "sarsa", trials=20, seed=seed).steps for seed in (1, 1, 2))
    assert np.array_equal(first, same_seed)
    assert not np.array_equal(first, other_seed)


@pytest.mark.filterwarnings("error")
def test_a_run_that_overflows_is_counted_and_does_not_affect_the_others():
    settings = [tuned("baird-moore", "sarsa", step_size=1e200), tuned("baird-moore", "sarsa")]
    result = train(PROBLEMS["baird-moore"], "sarsa", settings, trials=300)
    assert summarise_result(result, 3)["overflowed_runs"] == 1
    assert format_policy_rows(result, 0) == []
    assert result.final_lengths[1] < 4
