"""The library versions and the processor, on which a run's results depend in addition to its configuration."""

import platform
import re
from functools import cache
from importlib import metadata
from pathlib import Path

VERSION = "0.1.0.dev0"
LIBRARIES = ("torch", "numpy", "gymnasium", "minigrid")


def get_processor_name() -> str:
    """Floating-point rounding differs between processors, and a run diverges from the first differing bit."""
    cpuinfo_path = Path("/proc/cpuinfo")  # platform.processor() is empty or only the architecture on Linux
    name = re.search(r"^model name\s*: (.+)", cpuinfo_path.read_text(), re.MULTILINE) if cpuinfo_path.exists() else None
    return name[1] if name else platform.machine()


@cache
def get_versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in LIBRARIES}
    return {"vsmm": VERSION} | libraries | {"python": platform.python_version(), "processor": get_processor_name()}
