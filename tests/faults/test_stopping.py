"""Ctrl-C, Ctrl-Z and kill, with environments that hang or have processes of their own."""

import multiprocessing
import os
import shutil
import signal
import threading
import time

import psutil
import pytest
import tomli_w
from support import (
    SMALL,
    TIMEOUT_SECONDS,
    make_edge_case_task,
    make_small_config,
    start_command,
    train_serially,
    wait_until,
    write_small_config,
)

from vsmm.common.store.run_dir import RunDir
from vsmm.envs.stepping.watchdog import PendingCall
from vsmm.launch.signals import stop_on_signals

UNBOUNDED_RUN = {"steps": 10**9, "checkpoint_seconds": 3600}
MINIMAL_BATCH = {"segments": 1, "envs": 2}
STACK_AGENT = {"method": "stack"}  # which needs no critic


def count_batches(run):
    return len(run.read_metrics())


def stop_command(command, signal_number=signal.SIGINT, twice=False):
    """Signal `command`, assert that it leaves no traceback or process, and return its exit status."""
    os.killpg(command.pid, signal_number)
    if twice:
        time.sleep(0.3)
        os.killpg(command.pid, signal_number)
    status = command.wait(TIMEOUT_SECONDS)
    wait_until(lambda: not command.list_processes(), seconds=15, description=command.list_processes())
    assert "Traceback" not in command.log()
    return status


def prepare_command(directory, mode, task, **run):
    """Write the config for `mode`, and return the command's arguments and its run directory."""
    tables = SMALL | {
        "task": task,
        "batch": MINIMAL_BATCH,
        "agent": STACK_AGENT,
        "run": SMALL["run"] | UNBOUNDED_RUN | run,
    }
    if mode == "study":
        (directory / "study.toml").write_text(tomli_w.dumps({"seeds": 1, "base": tables}))
        return ["study", directory / "study.toml", "--out", directory / "out"], RunDir(directory / "out/runs/base.0")
    (directory / "run.toml").write_text(tomli_w.dumps(tables))
    flags = ["--serial"] if mode == "serial" else []
    return ["train", directory / "run.toml", "--run-dir", directory / "run", *flags], RunDir(directory / "run")


def trigger_fault(directory, run):
    wait_until(lambda: count_batches(run) > 2)
    (directory / "fault_enabled").touch()
    wait_until(lambda: (directory / "fault_pid").exists() and (directory / "fault_pid").read_text())


@pytest.mark.parametrize(("mode", "signal_number"), [("serial", signal.SIGINT), ("study", signal.SIGTERM)])
def test_a_run_whose_environment_hangs_reports_it_and_saves_at_the_first_signal(tmp_path, mode, signal_number):
    arguments, run = prepare_command(
        tmp_path, mode, make_edge_case_task("Faulty", directory=str(tmp_path), fault="sleep")
    )
    with start_command(tmp_path, *arguments) as command:
        trigger_fault(tmp_path, run)
        wait_until(lambda: "an environment's step" in (run.read_status()["waiting_for"] or ""))
        assert stop_command(command, signal_number) == 128 + signal_number
    assert run.load_checkpoint().step == run.read_metrics()[-1]["step"]
    assert not list(tmp_path.glob("out/results/*"))


@pytest.mark.parametrize("mode", ["serial", "processes", "study"])
def test_a_second_ctrl_c_ends_even_native_code_that_holds_the_gil(tmp_path, mode):
    arguments, run = prepare_command(
        tmp_path, mode, make_edge_case_task("Faulty", directory=str(tmp_path), fault="native")
    )
    with start_command(tmp_path, *arguments) as command:
        trigger_fault(tmp_path, run)
        assert stop_command(command, twice=True) == (-signal.SIGKILL if mode == "serial" else 130)
    assert "Stopped at once" in command.log()


@pytest.mark.parametrize(("mode", "fault"), [("processes", "sleep"), ("processes", "native"), ("study", "sleep")])
def test_a_hung_process_is_restarted(tmp_path, mode, fault):
    task = make_edge_case_task("Faulty", directory=str(tmp_path), fault=fault, once=True)
    arguments, run = prepare_command(tmp_path, mode, task, hang_seconds=1)
    with start_command(tmp_path, *arguments) as command:
        trigger_fault(tmp_path, run)
        wait_until(lambda: "run.hang_seconds" in command.log())
        before = count_batches(run)
        wait_until(lambda: count_batches(run) > before + 5)
        assert not psutil.pid_exists(int((tmp_path / "fault_pid").read_text()))
        assert stop_command(command) == 130


def test_a_slow_environment_is_not_classified_as_hung():
    assert PendingCall("step", 31, 0.1, False).is_hung(30) and PendingCall(None, 0, 0.1, False).is_hung(
        30, report_age_seconds=31
    )
    assert not PendingCall("reset", 100, 20, False).is_hung(30) and not PendingCall("start", 200, 0, True).is_hung(30)
    assert PendingCall("step", 25, 20, False).waiting_for is None


@pytest.mark.parametrize("mode", ["serial", "study"])
def test_ctrl_c_saves_though_the_environment_has_processes(tmp_path, mode):
    arguments, run = prepare_command(tmp_path, mode, make_edge_case_task("Remote"))
    with start_command(tmp_path, *arguments) as command:
        wait_until(lambda: count_batches(run) > 2)
        assert stop_command(command) == 130
    assert run.load_checkpoint().step == run.read_metrics()[-1]["step"] and not list(tmp_path.glob("out/results/*"))


def test_a_forked_process_that_is_terminated_at_once_ends():
    with stop_on_signals(threading.Event()):
        for _ in range(20):
            (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,))).start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM


def test_a_study_that_is_killed_and_started_again_at_once_has_no_failure(tmp_path):
    arguments, run = prepare_command(
        tmp_path, "study", make_edge_case_task("Faulty", directory=str(tmp_path), fault="native", once=True)
    )
    with start_command(tmp_path, *arguments) as first:
        trigger_fault(tmp_path, run)
        first.kill()
        first.wait()
        with start_command(tmp_path, *arguments) as second:
            wait_until(lambda: "waiting for another process" in second.log())
            for _ in range(2):  # the first study's run, and then the second's own
                before, pid = count_batches(run), int((tmp_path / "fault_pid").read_text())
                os.kill(pid, signal.SIGKILL)
                wait_until(lambda before=before: count_batches(run) > before + 5)
                (tmp_path / "fault_pid").unlink()
                trigger_fault(tmp_path, run)
            assert "Going on from step" in second.log()
            assert stop_command(second, twice=True) == 130
    assert not list(tmp_path.glob("out/results/*"))


@pytest.mark.parametrize("mode", ["serial", "study"])
@pytest.mark.parametrize("seconds", [0, 0.1, 0.4, 1.5])
def test_ctrl_c_while_a_command_starts_prints_no_traceback(tmp_path, mode, seconds):
    with start_command(tmp_path, *prepare_command(tmp_path, mode, make_edge_case_task("Lamp"))[0]) as command:
        wait_until(lambda: len(command.list_processes()) > 1)  # Python itself has started
        time.sleep(seconds)
        assert stop_command(command) == 130


def test_ctrl_c_while_resume_starts_leaves_an_accurate_summary(tmp_path):
    run = RunDir(train_serially(tmp_path / "run", make_small_config(run={"steps": 1024})).run_dir)
    with start_command(tmp_path, "resume", run.path, "--steps", 10**9) as command:
        wait_until(lambda: run.read_config().run.steps == 10**9)
        with start_command(tmp_path, "resume", run.path, "--steps", 2048) as second:
            os.kill(command.pid, signal.SIGSTOP)
            assert second.wait(TIMEOUT_SECONDS) == 2 and "Another process" in second.log()
        assert run.read_config().run.steps == 10**9
        os.killpg(command.pid, signal.SIGINT)
        os.kill(command.pid, signal.SIGCONT)
        assert command.wait(TIMEOUT_SECONDS) == 130
    summary = run.read_summary()
    assert summary["steps"] >= 1024 and not summary["finished"]
    assert f"Stopped at step {summary['steps']:,}." in command.log()


def suspend(command):
    os.killpg(command.pid, signal.SIGTSTP)
    wait_until(lambda: {process.status() for process in command.list_processes()} == {psutil.STATUS_STOPPED})


@pytest.mark.parametrize("mode", ["processes", "study"])
def test_ctrl_z_suspends_the_whole_run_which_then_writes_only_to_its_own_directory(tmp_path, mode):
    arguments, run = prepare_command(
        tmp_path, mode, make_edge_case_task("Lamp"), checkpoint_seconds=0.2, hang_seconds=1
    )
    with start_command(tmp_path, *arguments) as command:
        wait_until(lambda: count_batches(run) > 2)
        suspend(command)
        before = run.read_metrics()
        time.sleep(3)
        moved = RunDir(run.path.rename(tmp_path / "moved"))
        train_serially(run.path, make_small_config(run={"steps": 512}))
        files = {file: file.read_bytes() for file in run.path.rglob("*") if file.is_file()}
        os.killpg(command.pid, signal.SIGCONT)
        wait_until(lambda: count_batches(moved) > len(before) + 2)
        assert moved.read_metrics()[len(before) + 1]["seconds"] - before[-1]["seconds"] < 3, "the pause is not counted"
        if mode == "processes":
            suspend(command)
            shutil.rmtree(moved.path)
            os.killpg(command.pid, signal.SIGCONT)
            assert command.wait(TIMEOUT_SECONDS) == 1 and "has been deleted" in command.log()
            assert "Restarting" not in command.log() and "silent" not in command.log()
        else:
            assert stop_command(command) == 130
    assert files == {file: file.read_bytes() for file in run.path.rglob("*") if file.is_file()}


def test_a_suspended_run_that_is_killed_saves_and_leaves_no_process(tmp_path):
    run = RunDir(tmp_path / "run")
    with start_command(
        tmp_path, "train", write_small_config(tmp_path, run=UNBOUNDED_RUN), "--run-dir", run.path
    ) as command:
        wait_until(lambda: count_batches(run) > 2)
        suspend(command)
        command.kill()
        wait_until(lambda: not command.list_processes())
    assert run.load_checkpoint().step == run.read_metrics()[-1]["step"]
