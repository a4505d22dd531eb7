import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from vsmm.cli.tabular import tabular
from vsmm.common.errors import InputError


@pytest.fixture
def run_tabular(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    app.command()(tabular)
    return lambda line: CliRunner().invoke(app, line, catch_exceptions=False).stdout


def test_json_is_all_that_is_printed_and_torch_is_not_imported(tmp_path):
    script = (
        "import sys; from vsmm.cli.tabular import tabular;"
        "tabular(problem='maze', runs=3, trials=20, as_json=True); assert 'torch' not in sys.modules"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    result = json.loads(process.stdout)
    assert (result["optimal_length"], len(result["final_lengths"])) == (5.3, 3)
    assert (tmp_path / result["plot"]).read_bytes().startswith(b"\x89PNG")


def test_the_policy_is_printed_as_a_table(run_tabular):
    rows = [line.split() for line in run_tabular("--problem baird-moore --runs 5 --bits 0").splitlines()]
    assert ["sees", "does", "visits", "back", "forward"] in rows
    assert ["start", "forward", "1.00", "0%", "100%"] in rows


def test_only_a_named_plot_is_overwritten(run_tabular, tmp_path):
    existing_plot = tmp_path / "tabular-load-unload-vaps.png"
    existing_plot.write_text("mine")
    assert json.loads(run_tabular("--trials 1 --json"))["plot"] == "tabular-load-unload-vaps-2.png"
    assert existing_plot.read_text() == "mine"
    run_tabular(f"--trials 1 --out {existing_plot.name}")
    assert existing_plot.read_bytes().startswith(b"\x89PNG")


def test_flags_replace_tuned_settings(run_tabular):
    settings = json.loads(run_tabular("--algorithm sarsa --trials 2 --trace-decay 0 --accumulating --json"))["settings"]
    assert (settings["trace_decay"], settings["replacing"]) == (0, False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--problem mase", "Did you mean 'maze'"),
        ("--algorithm sarsaa", "Did you mean 'sarsa'"),
        ("--algorithm sarsa --beta 0.5", "belongs to vaps"),
        ("--trace-decay 0.5", "belongs to sarsa"),
        ("--beta 2", "between 0 and 1"),
        ("--last-temperature nan", "positive"),
        ("--trials 1000000000", "at most"),
        ("--out curves.txt", ".png"),
        ("--out missing/curves.png", "create the directory"),
    ],
)
def test_invalid_input_is_reported_and_nothing_is_written(run_tabular, tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        run_tabular(line)
    assert not list(tmp_path.iterdir())
