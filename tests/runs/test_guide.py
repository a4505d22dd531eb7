"""The guide's files and commands as they are written, and the examples that use the callback."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

from faults.hosts import Network
from support import ROOT

PATH = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def run_checked(directory, *command, **variables):
    result = subprocess.run(command, cwd=directory, env=os.environ | PATH | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_the_guide_works_end_to_end(tmp_path):
    output = ""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL):
        if language == "sh":
            output += run_checked(tmp_path, "sh", "-ec", text).stdout
        elif language == "text":
            assert text in output
        else:
            (tmp_path / text.split()[1]).write_text(text)
    run_checked(tmp_path, "python", "peak.py")
    assert "Solved at step" in output and "{'is_success': True}" in output
    assert {"aggregate.pdf", "table.tex", "curves.csv"} <= {file.name for file in tmp_path.glob("runs/delays/report/*")}


def test_optuna_prunes_a_trial_that_lags(tmp_path):
    result = run_checked(tmp_path, sys.executable, ROOT / "examples/optuna_search.py", "5")
    assert "pruned" in result.stderr and float(result.stdout.split()[-1]) > 0.8


def test_weights_and_biases_gets_every_update_without_a_network(tmp_path):
    with Network() as network:
        network.add("offline")
        command = *network.get_command_prefix("offline"), sys.executable, ROOT / "examples/wandb_offline.py"
        run_checked(tmp_path, *command, HOME=str(tmp_path), WANDB_ERROR_REPORTING="false")
    [log] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert log.read_bytes().count(b"explained_variance") >= 9


def test_a_linear_probe_decodes_the_cue_at_the_decision(capsys):
    runpy.run_path(str(ROOT / "examples/linear_probe.py"))
    assert float(capsys.readouterr().out.split()[-1]) > 0.9
