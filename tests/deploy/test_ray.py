"""`--ray` on a real cluster of two nodes, on hosts that have no default route."""

import secrets
import shutil
import signal
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from sys import executable

import psutil
import pytest
import tomli_w
from faults.cluster import INACTIVE_STATES, Cluster, make_fault_config
from faults.hosts import Network, run
from support import (
    SMALL,
    TIMEOUT_SECONDS,
    VSMM,
    find_free_port,
    make_edge_case_task,
    run_command,
    skip_missing_dependency,
    wait_until,
    write_small_config,
)

from vsmm.common.config import merge_tables
from vsmm.common.store.checkpoints import get_latest_step
from vsmm.common.store.results import StudyDir
from vsmm.common.store.run_dir import RunDir


class RayCluster(Cluster):
    """Each node has its own UTS and PID namespaces, so that killing it ends all of its processes."""

    def start_nodes(self, network, temporary_directory):
        # Without this file Ray queries cloud metadata services, even with usage statistics disabled.
        (temporary_directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self._environment_prefix = [
            "env",
            f"HOME={temporary_directory}",
            f"RAY_TMPDIR={temporary_directory}",
            "RAY_USAGE_STATS_ENABLED=0",
            "RAY_worker_niceness=0",  # at Ray's default of 15, other tests' processes would starve its workers
        ]
        self._environment_prefix += ["RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={secrets.token_hex()}"]
        (self.directory / "hosts").write_text("".join(f"{network.add(name)} {name}\n" for name in ("head", "worker")))
        self.head = f"{network.addresses['head']}:6379"
        self._start_node(network, "head", "--head", "--include-dashboard=false", "--disable-usage-stats")
        self.add_worker = lambda: self._start_node(network, "worker", "--address", self.head)
        self.add_worker()

    def _start_node(self, network, name, *flags):
        assert run(*network.get_command_prefix(name), "ip", "route", "show", "default") == ""
        namespace_command = ["unshare", "--pid", "--uts", "--mount-proc", "--kill-child"]
        namespace_command += [
            "sh",
            "-c",
            f'hostname {name} && mount --bind "$0" /etc/hosts && "$@"',
            self.directory / "hosts",
            *self._environment_prefix,
        ]
        node_flags = [
            "--node-ip-address",
            network.addresses[name],
            "--num-cpus",
            2,
            "--object-store-memory",
            80 * 2**20,
        ]
        ray = [executable, "-u", "-m", "ray.scripts.scripts", "start", "--block", "--resources", '{"TPU": 0}']
        self.start(name, *network.get_command_prefix(name), *namespace_command, *ray, *node_flags, *flags)
        wait_until(lambda: "Ray runtime started" in self.read_log(name) or self.processes[name].poll() is not None)
        assert self.processes[name].poll() is None, self.read_log(name)

    def start_driver(self, *arguments):
        """Start `vsmm` with `arguments` on the head node."""
        node_pid = psutil.Process(self.processes["head"].pid).children()[0].pid
        nsenter_command = [
            "nsenter",
            "--target",
            node_pid,
            "--net",
            "--pid",
            "--uts",
            "--mount",
            *self._environment_prefix,
        ]
        self.start("driver", *nsenter_command, *VSMM, *arguments, "--ray", self.head)

    def find_actors_on(self, node):
        actors = []
        for process in psutil.Process(self.processes[node].pid).children(recursive=True):
            with suppress(psutil.Error):
                actors += [process] * ("ray::_run_actor" in process.cmdline())
        return actors

    def list_live_actors(self):
        return sorted(name for name, state in self.read_actor_states().items() if state not in INACTIVE_STATES)


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    if not find_spec("ray"):
        skip_missing_dependency("Ray is not installed")
    directory = tmp_path_factory.mktemp("ray")
    temporary_directory = Path(tempfile.mkdtemp())  # Ray's Unix socket paths have a length limit
    try:
        with Network() as network, RayCluster(directory, make_fault_config(directory)) as cluster:
            cluster.start_nodes(network, temporary_directory)
            yield cluster
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def test_ray_schedules_and_restarts_the_actors_and_the_run_resumes_on_the_cluster(ray):
    ray.start_driver("train", ray.config, "--run-dir", ray.run.path, "--actors", 2)
    wait_until(lambda: sorted(name.split("@")[1] for name in ray.list_live_actors()) == ["head", "worker"])
    ray.wait_for_batches()

    [worker_actor] = ray.find_actors_on("worker")
    wait_for_join_log = ray.expect_log("has joined", "driver")
    worker_actor.kill()
    wait_for_join_log()
    assert len(ray.find_actors_on("head") + ray.find_actors_on("worker")) == 2
    wait_until(lambda: ray.read_status()["latest"]["success_rate"] > 0.9)

    psutil.Process(ray.processes["driver"].pid).children()[0].send_signal(signal.SIGINT)
    assert ray.wait_for_exit("driver") == 128 + signal.SIGINT
    wait_until(lambda: not ray.find_actors_on("head") + ray.find_actors_on("worker"), description="the actors' end")

    target_step = ray.run.read_summary()["steps"] + 2048
    ray.start_driver("resume", ray.run.path, "--steps", target_step, "--actors", 1)
    assert ray.wait_for_exit("driver") == 0, ray.read_log("driver")
    assert (ray.run.read_summary()["steps"], ray.run.read_summary()["finished"]) == (target_step, True)


def test_a_study_is_distributed_and_the_runs_of_a_lost_node_resume_from_checkpoints(ray, tmp_path):
    """Runs on the worker hang at step 2,048 until that node is killed."""
    base = SMALL | {
        "task": make_edge_case_task("HangingEnv", host="worker", after=64),
        "run": {"steps": 4096, "checkpoint_seconds": 1e-6},
    }
    (file := tmp_path / "study.toml").write_text(tomli_w.dumps({"seeds": 3, "base": base}))
    study_directory = StudyDir(tmp_path / "out")
    ray.start_driver("study", file, "--out", study_directory.path)

    def find_hung_runs():
        runs = [RunDir(path) for path in study_directory.path.glob("runs/*")]
        runs = [run for run in runs if (run.read_summary() or {}).get("steps") == 2048]
        return [run for run in runs if get_latest_step(run.checkpoints) == 2048]  # the summary may arrive first

    wait_until(
        lambda: find_hung_runs() and len(find_hung_runs()) + len([*study_directory.path.glob("results/*.json")]) == 3,
    )
    before = {run: run.read_metrics() for run in find_hung_runs()}
    ray.kill("worker")
    assert ray.processes["driver"].wait(TIMEOUT_SECONDS) == 0, ray.read_log("driver")
    assert "was lost. Going on from step 2,048" in ray.read_log("driver")
    for hung_run, lines in before.items():
        assert hung_run.read_metrics()[:4] == lines and [line["step"] for line in hung_run.read_metrics()] == list(
            range(512, 4097, 512)
        )
        assert hung_run.load_checkpoint().step == 4096 and len([*hung_run.checkpoints.iterdir()]) == 3
    [condition] = study_directory.read_plan().conditions
    assert [study_directory.read_result(condition, seed).status for seed in range(3)] == ["finished"] * 3
    ray.add_worker()


def test_ctrl_c_ends_a_studys_runs_on_the_nodes_and_the_same_command_continues_them(ray, tmp_path):
    (file := tmp_path / "study.toml").write_text(
        tomli_w.dumps({"seeds": 1, "base": merge_tables(SMALL, {"run": {"steps": 10**9}})})
    )
    saved_steps = [0]

    def has_active_runs():
        nodes = [psutil.Process(ray.processes[node].pid) for node in ("head", "worker")]
        processes = [child for node in nodes for child in node.children(recursive=True)]
        with suppress(psutil.Error):
            return any("/vsmm-" in open_file.path for process in processes for open_file in process.open_files())
        return True

    for _ in range(2):
        ray.start_driver("study", file, "--out", tmp_path / "out")
        run_dir = RunDir(tmp_path / "out/runs/base.0")
        wait_until(lambda run_dir=run_dir: (run_dir.read_summary() or {}).get("steps", 0) > saved_steps[-1])
        assert has_active_runs()
        psutil.Process(ray.processes["driver"].pid).children()[0].send_signal(signal.SIGINT)
        assert ray.wait_for_exit("driver") == 128 + signal.SIGINT
        wait_until(lambda: not has_active_runs(), description="the runs' end")
        saved_steps.append(run_dir.load_checkpoint().step)
    assert run_dir.starts == 2 and not [*tmp_path.glob("out/results/*")]


def test_the_actors_of_a_lost_node_move_to_another_with_a_users_encoder(ray, tmp_path):
    ray.run = type(ray.run)(tmp_path / "run")
    ray.start_driver(
        "train", ray.config, "--run-dir", ray.run.path, "--actors", 2, "--set", "agent.encoder=user_plugins:Flat"
    )
    wait_until(lambda: len(ray.list_live_actors()) == 2 and ray.find_actors_on("worker"))
    ray.kill("worker")
    wait_until(lambda: ray.list_live_actors() == ["ray-0@head", "ray-1@head"])
    ray.wait_for_batches()


@pytest.mark.parametrize(("address", "suggestion"), [("local", "HOST:PORT"), ("127.0.0.1:{}", "ray start --head")])
def test_an_address_without_a_cluster_is_refused_before_there_is_a_run(tmp_path, address, suggestion):
    if not find_spec("ray"):
        skip_missing_dependency("Ray is not installed")
    result = run_command(
        "train", write_small_config(tmp_path), "--ray", address.format(find_free_port()), "--run-dir", tmp_path / "run"
    )
    assert result.returncode == 2 and suggestion in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()
