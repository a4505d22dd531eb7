"""Executes deploy/Dockerfile without Docker: in a directory, on the host's Python instead of the base image."""

import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from string import Template

from support import ROOT

PREFIX = "/opt/vsmm"  # the Dockerfile writes only under this path
TORCH_DEPENDENCIES = ("nvidia", "cuda", "triton")  # name prefixes; requirements.txt leaves their versions to torch
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))


@dataclass
class Image:
    directory: Path
    environment: dict
    workdir: Path | None = None
    user: str = "0:0"


def read_instructions():
    lines = (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [tuple(line.split(None, 1)) for line in lines if line and not line.startswith("#")]


def copy_context(target):
    """Copy the files that .dockerignore includes to `target`."""
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*" and all(rule.startswith(("!", "**/")) for rule in rules[1:]), "only a list of names is read"
    ignored = shutil.ignore_patterns(*(rule[3:] for rule in rules if rule.startswith("**/")))
    target.mkdir()
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, target / name, ignore=ignored)
        else:
            shutil.copy(ROOT / name, target)


def link_installed_requirements(venv_directory):
    """Saves unpacking and compiling several gigabytes, since pip skips a pinned version that is already there."""
    pins = {pin.lower().replace("_", "-") for pin in (ROOT / "requirements.txt").read_text().split()}
    target = Path(sysconfig.get_path("purelib", "venv", {"base": venv_directory}))
    target.mkdir(parents=True)
    names = {
        file.parts[0]
        for package in distributions(path=[str(SITE_PACKAGES)])
        if f"{package.name}=={package.version}".lower().replace("_", "-") in pins
        or package.name.startswith(TORCH_DEPENDENCIES)
        for file in package.files
    }
    for name in names - {"..", "__pycache__"}:
        (target / name).symlink_to(SITE_PACKAGES / name)


def build_image(directory, **arguments):
    """`arguments` are the values of its ARG instructions."""
    copy_context(context := directory / "context")
    (base := directory / "base").mkdir()
    (base / "python").symlink_to(Path(sys.executable).resolve())
    image = Image(directory / "image", {"PATH": f"{base}:/usr/bin:/bin"})
    link_installed_requirements(image.directory / "venv")
    # Preserve pip's environment variables, which configure the package index.
    host_environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV"))
    }
    for instruction, text in read_instructions():
        text = text.replace(PREFIX, str(image.directory))
        match instruction:
            case "ENV":
                pairs = Template(text).substitute(image.environment).split()
                image.environment |= dict(pair.split("=", 1) for pair in pairs)
            case "ARG":
                name, _, default = text.partition("=")
                host_environment[name] = arguments.get(name, default.strip('"'))
            case "WORKDIR":
                image.workdir = Path(text)
                image.workdir.mkdir(parents=True, exist_ok=True)
            case "COPY":
                source, target = text.split()
                subprocess.run(["cp", "-r", f"{context}/{source}", target], cwd=image.workdir, check=True)
            case "RUN":
                subprocess.run(
                    text, shell=True, cwd=image.workdir, env=host_environment | image.environment, check=True
                )
            case "USER":
                image.user = text
            case _:
                assert instruction in ("FROM", "CMD"), f"{instruction} is not supported"
    return image
