"""The Dockerfile's install steps, and then the services' own commands and health checks, on separate hosts."""

import json
import os
from contextlib import closing

import psutil
import pytest
from deploy.engine import Engine, read_services
from deploy.image import build_image
from faults.hosts import Network
from support import TIMEOUT_SECONDS, find_executable, wait_until

from vsmm.common.store.run_dir import RunDir

TASK = "--task distractor --option length=2 --option rate=0.0 --steps 1e9 --set eval.every=0"
WORKERS = ("learner-1", "critic-1", "actor-1", "actor-2")
CHECKOUT_OWNER = 1234


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    for name in ("bwrap", "redis-server", "prometheus", "wget"):
        find_executable(name)
    read_services()
    with Network() as network:
        (directory := tmp_path_factory.mktemp("build")).chmod(0o755)
        with closing(
            Engine(tmp_path_factory.mktemp("compose"), build_image(directory, VSMM_PACKAGES="vizdoom"), network)
        ) as engine:
            os.chown(engine.project / "deploy", CHECKOUT_OWNER, CHECKOUT_OWNER)
            engine.up(VSMM_ARGS=TASK)
            yield engine


def query_prometheus(engine, query):
    url = f"http://prometheus:9090/api/v1/query?query={query}"
    response = engine.containers["prometheus-1"].execute("wget", "-qO-", url).stdout
    return [float(row["value"][1]) for row in json.loads(response)["data"]["result"]] if response else []


def test_every_service_becomes_healthy_and_prometheus_records_learning_progress(engine):
    for container in engine.containers.values():
        if "healthcheck" in container.service:
            wait_until(container.is_healthy, description=container.service["command"])
            assert container.get_main_process().uids().real == 1000
    wait_until(lambda: query_prometheus(engine, "up") == [1, 1])
    wait_until(lambda: query_prometheus(engine, "vsmm_live_actors") == [2])
    wait_until(lambda: min(query_prometheus(engine, "vsmm_success_ratio"), default=0) > 0.95)


def test_the_counts_are_in_redis_behind_a_password_that_is_written_nowhere_else(engine):
    password = (engine.directory / "volumes" / "redis-password" / "password").read_bytes().strip()
    redis = engine.containers["redis-1"]
    assert len(password) == 64
    assert "NOAUTH" in redis.execute("redis-cli", "ping").stdout
    keys = 'REDISCLI_AUTH="$(cat /redis/password)" redis-cli keys "*"'
    wait_until(lambda: ":counts" in redis.execute("sh", "-c", keys).stdout)
    assert list((engine.directory / "volumes" / "redis-data").rglob("*.aof"))

    files = [*engine.directory.glob("*.log"), *engine.project.rglob("*.json*"), *engine.project.rglob("*.toml")]
    commands = [" ".join(p.info["cmdline"] or []).encode() for p in psutil.process_iter(["cmdline"])]
    assert not any(password in text for text in commands + [file.read_bytes() for file in files])


def test_an_actor_has_only_the_actor_key(engine):
    keys = engine.containers["actor-1"].execute("sh", "-c", "cat /keys/*").stdout
    assert "actor_secret" in keys and "service_secret" not in keys


def test_the_image_runs_memory_gym_and_an_extra_package(engine):
    script = (
        "from vsmm.envs.tasks import make_env; print(make_env('mortar').reset(seed=0)[0].shape);"
        "env = make_env('VizdoomBasic-v1'); print(env.reset(seed=0)[0]['screen'].shape); env.close()"
    )
    result = engine.containers["actor-1"].execute("python", "-c", script)
    assert result.stdout == "(84, 84, 3)\n(240, 320, 3)\n", result.stderr


def test_a_killed_learner_resumes_with_the_same_keys_and_actors(engine):
    actors = [engine.containers[name] for name in ("actor-1", "actor-2")]
    wait_until(actors[0].is_healthy)
    engine.containers["learner-1"].get_main_process().kill()
    assert engine.containers["learner-1"].process.wait() != 0, "or on-failure would not restart it"
    wait_until(lambda: not actors[0].is_healthy())
    engine.up(VSMM_ARGS=TASK)
    wait_until(lambda: "Continuing from step" in engine.containers["learner-1"].read_log())
    wait_until(lambda: all(actor.is_healthy() for actor in actors))


def test_a_finished_run_exits_cleanly_and_a_second_up_reports_it_finished(engine):
    arguments = f"{TASK} --stop-at 0.95"
    engine.up(VSMM_ARGS=f"{arguments} --linger 5")
    assert [engine.containers[name].process.wait(TIMEOUT_SECONDS) for name in WORKERS] == [0, 0, 0, 0]
    assert engine.containers["prometheus-1"].is_healthy()
    assert query_prometheus(engine, "max_over_time(vsmm_finished[1h])") == [1]
    run = RunDir.open(engine.project / "runs" / "compose")
    summary = run.read_summary()
    assert summary["finished"] and summary["success_rate"] >= 0.95
    assert run.path.parent.stat().st_uid == CHECKOUT_OWNER
    assert all(path.stat().st_mode & 0o004 for path in run.path.rglob("*")), "any user can read the run"

    engine.up(VSMM_ARGS=arguments)
    assert [engine.containers[name].process.wait(TIMEOUT_SECONDS) for name in WORKERS[1:]] == [0, 0, 0]
    learner = engine.containers["learner-1"]
    learner.get_main_process().terminate()  # instead of waiting for its 30 s to pass
    assert learner.process.wait(TIMEOUT_SECONDS) == 0
    assert "is finished. To start another" in learner.read_log() and "VSMM_RUN=" in learner.read_log()
    assert run.read_summary() == summary


def test_a_copy_with_crlf_trains_a_users_memory_as_user_0_which_rootless_docker_needs(engine):
    for path in (engine.project / "docker-compose.yml", *(engine.project / "deploy").rglob("*.*")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    engine.up(VSMM_ARGS=f"{TASK} --method fading_memory:Fading", VSMM_RUN="rootless", VSMM_UID="0", VSMM_GID="0")
    for container in engine.containers.values():
        if "healthcheck" in container.service:
            wait_until(container.is_healthy, description=container.service["command"])
            assert container.get_main_process().uids().real == 0
    run = RunDir(engine.project / "runs" / "rootless")
    wait_until(lambda: run.metrics_file.exists() and run.metrics_file.stat().st_size)
    assert run.metrics_file.stat().st_uid == 0 and run.read_metrics()[0]["part_metrics"]["kept_share"] > 0
