"""Calling an environment, and converting its exceptions into errors that its author can act on."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ...common.errors import InputError, RunError, SignalExit
from .simulator_tracker import SIMULATOR_TRACKER
from .watchdog import WATCHDOG

OLD_API_ERROR_PATTERN = re.compile(
    r"values to unpack|cannot unpack|reset\(\) got an unexpected keyword argument"
    r"|Gym is incompatible|gymnasium\.Env class"
)


def make_old_api_error(evidence: str) -> InputError:
    return InputError(
        f"The environment seems to follow the old Gym API ({evidence}). It must be a gymnasium.Env whose "
        "reset(seed=None, options=None) returns (observation, info), and whose step(action) returns "
        "(observation, reward, terminated, truncated, info)."
    )


@contextmanager
def guard_env_call(call: str) -> Iterator[None]:
    """Track `call` and the resources that it creates, and report an environment's exception with its traceback."""
    try:
        with WATCHDOG.track_call(call):
            # Some simulators start at their first reset, and some again at each.
            may_start_simulator = call != "step" and (WATCHDOG.is_starting or SIMULATOR_TRACKER.has_resources)
            with SIMULATOR_TRACKER.track_resources() if may_start_simulator else nullcontext():
                yield
    except (InputError, RunError, SignalExit):
        raise
    except (Exception, SystemExit) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_from_caller = frame.f_globals.get("__name__", "").startswith(
            (f"{__package__}.instance", f"{__package__}.meter", "gymnasium.")
        )
        if is_from_caller and isinstance(error, TypeError | ValueError) and OLD_API_ERROR_PATTERN.search(str(error)):
            raise make_old_api_error(str(error).partition(". ")[0]) from None
        raise RunError(f"The environment raised an exception.\n{traceback.format_exc().rstrip()}") from None
