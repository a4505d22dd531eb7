import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib

from support import ROOT, TIMEOUT_SECONDS, write_small_config


def test_a_wheel_trains_from_another_directory(tmp_path):
    source, site, working_directory = (tmp_path / name for name in ("source", "site", "elsewhere"))
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    install = ["pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, source]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)  # pip builds the wheel

    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    directories = [file.parent.relative_to(source) for file in source.rglob("__init__.py")]
    assert {".".join(("vsmm", *directory.parts)) for directory in directories if directory.parts[0] != "build"} == set(
        packages
    )
    for package in packages:
        files = [file for file in (source.joinpath(*package.split(".")[1:])).rglob("*") if file.is_file()]
        assert all((site / "vsmm" / file.relative_to(source)).exists() for file in files)
    assert {entry.name.partition("-")[0] for entry in site.iterdir()} == {"bin", "vsmm"}

    # The libraries come from this environment, and -S keeps its editable vsmm out.
    working_directory.mkdir()
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{sysconfig.get_path('purelib')}"}
    command = [
        sys.executable,
        "-S",
        site / "bin/vsmm",
        "train",
        write_small_config(working_directory),
        "--steps",
        "1024",
    ]
    result = subprocess.run(
        command, cwd=working_directory, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert "Finished after 1,024 steps" in result.stdout, result.stderr
