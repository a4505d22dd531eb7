"""Installs peers whose version pins conflict with MiniGrid: without dependencies, in a venv layered over this one."""

import hashlib
import io
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from importlib.util import find_spec
from pathlib import Path
from urllib.request import urlopen

PEERS_DIRECTORY = Path(__file__).resolve().parent
PUFFERLIB = (
    "https://files.pythonhosted.org/packages/7c/e1/5292f9b69c6263707b40ba04a87e6b9bcc177281d31092f77afd90c412f1/"
    "pufferlib-3.0.0.tar.gz"
)
PUFFERLIB_SHA256 = "7df3a3e3f5f894d78d2a1f5374097890aec01473183e748abefe4f3faa10eaa9"


def install_peer(script):
    if script == "stable_baselines.py" or (script == "samplefactory.py" and find_spec("sample_factory")):
        return sys.executable
    name = {"samplefactory.py": "sample-factory", "puffer.py": "pufferlib"}[script]
    directory = PEERS_DIRECTORY.parents[1] / f".venv-{name}"
    if not (directory / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        link = Path(sysconfig.get_path("purelib", vars={"base": directory})) / "vsmm-env.pth"
        link.write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
        pip = [directory / "bin/pip", "install", "-q", "--no-deps"]
        subprocess.run([*pip, "-r", PEERS_DIRECTORY / f"{name}.txt"], check=True)
        if name == "pufferlib":
            _build_pufferlib(pip)
        (directory / "installed").touch()
    return directory / "bin/python"


def _build_pufferlib(pip):
    """Build without its games, whose libraries it would download. Its setup.py then lacks one variable. Needs g++."""
    archive = urlopen(PUFFERLIB).read()
    if hashlib.sha256(archive).hexdigest() != PUFFERLIB_SHA256:
        raise RuntimeError(f"{PUFFERLIB} does not have the expected SHA-256 {PUFFERLIB_SHA256}.")
    with tempfile.TemporaryDirectory() as directory, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory, filter="data")
        setup = Path(directory, "pufferlib-3.0.0/setup.py")
        setup.write_text("c_extension_paths = []\n" + setup.read_text())
        without_cuda = {"NO_OCEAN": "1", "PATH": str(Path(shutil.which("g++")).parent)}
        subprocess.run([*pip, "--no-build-isolation", setup.parent], env=os.environ | without_cuda, check=True)
