"""What a fresh checkout needs before anything is installed: its line endings, and a Python for `make`."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT, find_executable

# Reports `version`. Its venv records the interpreter's name in .venv/maker and has a no-op pip.
FAKE_PYTHON_SCRIPT = """#!{real} -I
import os, sys
if sys.argv[1] == "-c":
    sys.version_info = {version}
    exec(sys.argv[2])
else:
    os.makedirs(".venv/bin", exist_ok=True)
    os.symlink("/bin/true", ".venv/bin/pip")
    open(".venv/maker", "w").write(os.path.basename(sys.argv[0]))
"""


def test_git_with_autocrlf_checks_out_lf_and_leaves_released_formats_unchanged(tmp_path):
    files = {"deploy/init.sh": b"a\n", ".ci/run": b"a\n", "Makefile": b"a\n", "tests/formats/1/run/a.csv": b"a\r\n"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    shutil.copy(ROOT / ".gitattributes", tmp_path)
    for command in ("init", "add .", "checkout-index --all --prefix=out/"):
        subprocess.run([find_executable("git"), "-c", "core.autocrlf=true", *command.split()], cwd=tmp_path, check=True)
    assert {name: (tmp_path / "out" / name).read_bytes() for name in files} == files


def run_make(directory, pythons, *arguments, newline="\n"):
    for name in ("Makefile", "pyproject.toml", "requirements.txt"):
        (directory / name).write_text((ROOT / name).read_text(), newline=newline)
    for name, version in pythons.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(FAKE_PYTHON_SCRIPT.format(real=sys.executable, version=version))
        (directory / name).chmod(0o755)
    for name in ("date", "touch"):
        (directory / name).symlink_to(find_executable(name))
    command = [find_executable("make"), "setup", *arguments]
    return subprocess.run(command, cwd=directory, env={"PATH": str(directory)}, capture_output=True, text=True)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("pythons", "arguments", "expected_python"),
    [
        ({"python3": (3, 15, 0)}, [], "python3"),
        ({"python3": (3, 15, 0), "python3.14": (3, 14, 2)}, [], "python3.14"),
        ({"python3": (3, 12, 9), "python3.14": (3, 14, 1), "python3.15": (3, 15, 0)}, [], "python3.15"),
        ({"python3.14": (3, 14, 2), "mine": (3, 15, 0)}, ["PYTHON=mine"], "mine"),
        ({"python3.14": (3, 14, 2), ".venv/bin/python": (3, 15, 0)}, [], "python"),
    ],
)
def test_make_picks_a_python_that_the_pins_install_on(tmp_path, pythons, arguments, expected_python, newline):
    result = run_make(tmp_path, pythons, *arguments, newline=newline)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / ".venv" / "maker").read_text() == expected_python


@pytest.mark.parametrize(
    ("pythons", "arguments", "suggestion"),
    [
        ({"python3": (3, 13, 0)}, [], "make PYTHON="),
        ({"python3": (3, 15, 0), "mine": (3, 13, 0)}, ["PYTHON=mine"], "make PYTHON="),
        ({"python3": (3, 15, 0), ".venv/bin/python": (3, 11, 0)}, [], "Delete .venv"),
    ],
)
def test_without_a_supported_python_make_prints_a_suggestion_and_creates_no_venv(
    tmp_path, pythons, arguments, suggestion
):
    result = run_make(tmp_path, pythons, *arguments)
    assert result.returncode and "3.14 or later" in result.stderr and suggestion in result.stderr
    assert not (tmp_path / ".venv" / "maker").exists()
