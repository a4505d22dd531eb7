import re
import subprocess
import sys
import tomllib

import pytest
import tomli_w
from support import ROOT

from vsmm.cli.options import collect_setting_layers
from vsmm.common.config.methods import METHODS
from vsmm.common.config.parsing import parse_assignments
from vsmm.common.errors import InputError
from vsmm.envs.tasks import TASKS
from vsmm.launch.configure import configure, resolve_config

BASE_TOML = '[run]\nsteps = 1000000\nseed = 3\n\n[task.options]\nsize = 13\nstart = "random"\n'


@pytest.mark.parametrize(
    "data",
    [
        BASE_TOML.replace("\n", "\r\n").encode(),
        BASE_TOML.encode("utf-8-sig"),
        BASE_TOML.replace("1000000", "1e6").encode(),
        BASE_TOML.replace("1000000", "1_000_000").encode(),
        BASE_TOML.replace("13", "13.0  # größer").rstrip().encode(),
    ],
)
def test_encoding_and_formatting_variants_give_the_same_config(tmp_path, data):
    (base_path := tmp_path / "clean.toml").write_text(BASE_TOML)
    (variant_path := tmp_path / "saved.toml").write_bytes(data)
    assert resolve_config(configure(variant_path)) == resolve_config(configure(base_path))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (BASE_TOML.encode("utf-16"), "not UTF-8"),
        (BASE_TOML.replace('"random"', "“random”").encode(), "not valid TOML.*line 7"),
        (BASE_TOML.replace("1000000", "1,000,000").encode(), "not valid TOML.*line 2"),
        (BASE_TOML.replace("1000000", "1.5").encode(), "run.steps = 1.5: it must be a valid integer"),
        (BASE_TOML.replace("1000000", "true").encode(), "run.steps = True"),
        (BASE_TOML.replace("1000000", "inf").encode(), "run.steps = inf"),
        (b"", "holds no settings"),
        (b"steps = 5", "Did you mean 'run.steps'"),
        (b"[pp]\nepochs = 5", "Did you mean 'ppo.epochs'"),
        (b'task = "mortar"', r"task is a section"),
        (b"[ppo]\ngamma = nan", "ppo.gamma = nan"),
        (b"[ppo]\nminibatches = 65", "at most 64"),
        (b"[batch]\nenvs = 4096\nsteps = 4096", "A batch may hold"),
        (b'[agent]\nmethod = "lstm"\n[novelty]\nsource = "exact"', "does not go with the method"),
        (b"[task.options]\nsize = 12", "odd"),
        (b"[task.options]\nsise = 13", "Did you mean 'size'"),
        (b"[eval.variants.wide]\nview = 5", "eval.variants.wide has frames of shape"),
        (b"#" * 2**20 + b"\n", "larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_file_reports_the_cause(tmp_path, data, message):
    (path := tmp_path / "bad.toml").write_bytes(data)
    with pytest.raises(InputError, match=message):
        resolve_config(configure(path))


def test_a_flag_overrides_the_file_and_the_file_overrides_the_defaults(tmp_path):
    (path := tmp_path / "mine.toml").write_text('[task]\nname = "mortar"\n[run]\nseed = 1\n[batch]\nsteps = 8')
    config = configure(
        *collect_setting_layers(path, ["arena_size=4"], ["run.seed=2", "ppo.clip=.1"], seed="3", steps="2e6")
    )
    assert (config.run.seed, config.run.steps, config.ppo.clip, config.batch.steps) == (3, 2_000_000, 0.1, 8)
    assert (config.agent.capacity, config.task.options["arena_size"], config.task.options["command_count"]) == (
        128,
        4,
        [3],
    )


def test_values_on_the_command_line():
    actual = parse_assignments(["a=False", "b=[1, 2]", "c=word", "d=x=y", "e='7'", "f.g=1e-3"])
    assert actual == {"a": False, "b": [1, 2], "c": "word", "d": "x=y", "e": "7", "f": {"g": 0.001}}


@pytest.mark.parametrize("task", TASKS)
def test_every_resolved_configuration_round_trips_through_toml(task):
    for method in METHODS:
        config = configure({"task": {"name": task}, "agent": {"method": method}})
        assert configure(tomllib.loads(tomli_w.dumps(config.to_tables()))) == config


@pytest.mark.parametrize("method", ["guided", "lstm", "vsmm"])
def test_a_tasks_name_changes_no_setting_of_the_agent(method):
    configs = [
        configure({"task": {"name": name}, "agent": {"method": method}}) for name in (*TASKS, "MortarMayhem-Grid-v0")
    ]
    assert len({config.model_dump_json(exclude={"task", "eval"}) for config in configs}) == 1


@pytest.mark.parametrize("task", [*TASKS, "Other-v0"])
@pytest.mark.parametrize("method", ["vsmm-frequency", "vsmm-autoencoder"])
def test_the_default_bonus_per_step_does_not_exceed_the_discounting_cost(task, method):
    """The expected reward at chance is 0.5, and each step of delay reduces it by the fraction 1 − γ."""
    config = configure({"task": {"name": task}, "agent": {"method": method}})
    assert config.novelty.beta <= 0.5 * (1 - config.ppo.gamma) / 2


def test_the_reference_page_is_current():
    tables = subprocess.run(
        [sys.executable, ROOT / "docs/make_reference.py"], capture_output=True, text=True, check=True
    )
    assert re.search(r"`run.seed`", tables.stdout)
    assert tables.stdout in (ROOT / "docs/configuration.md").read_text()
