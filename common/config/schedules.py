"""A setting that is a number, or a schedule: a list of [step, value] points, linear in between."""

from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field, PlainSerializer, ValidatorFunctionWrapHandler, WrapValidator

Schedule = float | list[list[float]]
MAX_POINTS = 1000


def get_scheduled_value(schedule: Schedule, step: int) -> float:
    """Before the first point and after the last, the value is that point's."""
    if not isinstance(schedule, list):
        return schedule
    steps, values = np.transpose(schedule)
    return float(np.interp(step, steps, values))


def get_peak_value(schedule: Schedule) -> float:
    return max(value for _, value in schedule) if isinstance(schedule, list) else schedule


def _validate_schedule(value: Any, validate_number: ValidatorFunctionWrapHandler) -> Schedule:
    """The peak must be valid as a constant. The other points may fall to 0."""
    if not isinstance(value, list | tuple):
        return validate_number(value)
    is_table = 0 < len(value) <= MAX_POINTS and all(isinstance(x, list | tuple) and len(x) == 2 for x in value)
    if not is_table or not all(type(x) in (int, float) and 0 <= x < 1e18 for point in value for x in point):
        raise ValueError(f"a schedule is a list of at most {MAX_POINTS} [step, value] pairs of numbers from 0")
    if any(first[0] >= second[0] for first, second in pairwise(value)):
        raise ValueError("a schedule's steps must increase")
    points = [[int(step) if step == int(step) else step, float(number)] for step, number in value]
    validate_number(get_peak_value(points))
    return points


def _define_schedule(**limits: Any) -> Any:
    return Annotated[float, Field(**limits), WrapValidator(_validate_schedule), PlainSerializer(lambda value: value)]


if TYPE_CHECKING:
    WeightSchedule = RateSchedule = Schedule
else:
    WeightSchedule, RateSchedule = _define_schedule(ge=0), _define_schedule(gt=0, le=1)
