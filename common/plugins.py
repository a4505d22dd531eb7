"""Importing user code by name. A name may come from a run's files, in which case it is untrusted input."""

import os
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import InputError, SignalExit, make_unknown_name_error
from .randomness import IsolatedRngState, seed_globals
from .store.run_dir import CONFIG, IDENTITY

# Objects defined in a script or a notebook, keyed by name. Other processes cannot import them.
LOCAL_DEFINITIONS: dict[str, Any] = {}


@cache
def load_module(module_name: str) -> ModuleType:
    """Import a module that is installed or is in the working directory."""
    # Appended last, so that a user's random.py cannot shadow a library module.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if module_name.endswith(".py") or not all(part.isidentifier() for part in module_name.split(".")):
        raise InputError(f"{module_name!r} is not a module's name. For the file my_env.py, write my_env:Name.")
    try:
        with IsolatedRngState():  # random numbers drawn at import time are the same in every process
            seed_globals(0)
            for name in accumulate(module_name.split("."), "{}.{}".format):
                _require_outside_runs(name)
            return import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"Cannot import {module_name!r}: {error}. "
            f"It must be installed, or be in the working directory, {os.getcwd()}."
        ) from None
    except SignalExit:
        raise
    except SystemExit as error:
        raise InputError(f"Importing {module_name!r} called sys.exit({error.code!r}).") from None


def _require_outside_runs(module_name: str) -> None:
    spec = None if module_name in sys.modules else find_spec(module_name)
    for directory in Path(spec.origin).resolve().parents if spec and spec.origin and spec.has_location else ():
        if (directory / IDENTITY).is_file() and (directory / CONFIG).is_file():
            raise InputError(
                f"The module {module_name!r} lies inside the run {directory}, from which no code is imported. "
                "If you trust it, move it out of there."
            )


def load_class[Base](name: str, base: type[Base], kind: str) -> type[Base]:
    """Load `module:Name`. It must be a subclass of `base`, so that a name cannot invoke an arbitrary callable."""
    module_name, _, attribute = name.rpartition(":")
    imported_module = load_module(module_name)
    plugin_class = LOCAL_DEFINITIONS.get(name) or getattr(imported_module, attribute, None)
    if plugin_class is None and module_name == "__main__":
        raise InputError(
            f"The {kind} {attribute} was defined in a script or a notebook, and can be used only where it is defined. "
            "Use the Python API there, or move it into a module."
        )
    if plugin_class is None:
        raise make_unknown_name_error(
            kind, name, [f"{module_name}:{candidate}" for candidate in dir(imported_module) if candidate[:1].isupper()]
        )
    if not (isinstance(plugin_class, type) and issubclass(plugin_class, base)):
        base_module = "vsmm.agent" if base.__module__.startswith("vsmm.agent.") else base.__module__
        raise InputError(f"{name} is no {kind}: it must be a subclass of {base_module}.{base.__name__}.")
    return plugin_class
