"""The learner and the autoencoder on other devices than the CPU."""

import logging
from itertools import chain

import numpy as np
import pytest
import torch
from batches import compute_targets, make_learner_and_batch, make_loss_weights
from support import make_frames, make_image_spaces, make_small_config, train_serially
from torch.utils._python_dispatch import TorchDispatchMode

from vsmm.analysis.evaluation import evaluate
from vsmm.common.compute.tensors import get_module_arrays
from vsmm.common.config.methods import METHODS
from vsmm.common.data.arrays import select_by_prefix
from vsmm.common.errors import InputError
from vsmm.common.store.run_dir import RunDir
from vsmm.critic_service.sources import make_source
from vsmm.launch import Placement, configure, gpu_trial, resume, train
from vsmm.launch.study import run_study
from vsmm.learner.batch_view import BatchView
from vsmm.learner.ppo import Ppo
from vsmm.learner.runners import PackedRunner, PaddedRunner

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
AGENTS = [
    *({"method": name} for name in METHODS),
    {"method": "recall", "capacity": 3, "slot_reader": "attention", "eviction_policy": "reservoir"},
    {"method": "guided", "capacity": 5},
    {"method": "guided", "capacity": 3, "readers": 2, "clock": 4, "encoder": "pooled"},
]
PLUGIN_AGENT = {"method": "user_plugins:Delay"}  # no dropout, whose random masks would differ on a GPU
parametrize_agent = pytest.mark.parametrize(
    "agent", [agent for agent in AGENTS if "vsmm-" not in agent["method"]], ids=str
)
parametrize_task = pytest.mark.parametrize("task", ["distractor", "Cockpit-v0"])


def run_updates(config, batches, ppo):
    """The metrics and Adam's running mean of the gradients, after an update on each of the `batches`."""
    for step, (batch, digests) in enumerate(batches):
        novelty = np.linspace(0, 1, len(digests)) if config.novelty.source != "none" else None
        metrics = ppo.update(ppo.compute_pre_update_outputs(batch, digests), novelty, step)
    arrays, plugin_metrics = ppo.snapshot()[1], metrics.pop("part_metrics", {}) | metrics.pop("loss_weight", {})
    return metrics | plugin_metrics, np.concatenate(
        list(select_by_prefix("optimizer/mean", arrays).values()), axis=None
    )


def make_learners_and_batches(task, agent, device, count):
    """Return the config, `count` batches of different sizes, and identical learners on the CPU and `device`."""
    ppo = {"inverse": 0.1, "epochs": 1, "minibatches": 3, "learning_rate": 1e-5}
    config = make_small_config(task={"name": task}, agent=agent, ppo=ppo)
    cpu_learner, *batch = make_learner_and_batch(config)
    device_learner = Ppo(config, cpu_learner.policy.spaces, torch.device(device))
    device_learner.restore(*cpu_learner.snapshot())
    return (
        config,
        [batch, *(make_learner_and_batch(config, seed=seed)[1:] for seed in range(1, count))],
        cpu_learner,
        device_learner,
    )


@parametrize_agent
@parametrize_task
def test_padding_changes_no_update(task, agent):
    config, batches, unpadded, padded = make_learners_and_batches(task, agent, "cpu", 2)
    padded.runner = PaddedRunner(torch.device("cpu"))
    (metrics, mean), (padded_metrics, padded_mean) = (run_updates(config, batches, ppo) for ppo in (unpadded, padded))
    assert padded_metrics == pytest.approx(metrics, rel=2e-3, abs=1e-4)
    assert np.linalg.norm(padded_mean - mean) < 5e-3 * np.linalg.norm(mean)


class TransferRecorder(TorchDispatchMode):
    """Records the shapes of tensors copied between devices."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if (
            operator is torch.ops.aten._to_copy.default
            and keywords.get("device", source_device := arguments[0].device) != source_device
        ):
            self.shapes.append(arguments[0].shape)
            return torch.zeros_like(arguments[0], device=keywords["device"])
        return operator(*arguments, **keywords or {})


@parametrize_agent
@parametrize_task
def test_a_gradient_step_uploads_one_fixed_shape_tensor_and_weights_download_in_one_copy(task, agent, monkeypatch):
    """The meta device has shapes and no values: mixing it with CPU tensors, or reading a number from it, raises."""
    config, meta = (
        make_small_config(task={"name": task}, agent=agent, ppo={"inverse": 0.1, "epochs": 2}),
        torch.device("meta"),
    )
    on_cpu, batch, digests = make_learner_and_batch(config)
    targets, optimizer_tensors = compute_targets(on_cpu, on_cpu.compute_pre_update_outputs(batch, digests)), []
    monkeypatch.setattr(
        "vsmm.common.compute.optimizer.adam", lambda *lists, **_: optimizer_tensors.extend(chain(*lists))
    )
    ppo = Ppo(config, on_cpu.policy.spaces, meta)
    view = BatchView(ppo.policy, batch, digests, ppo.runner.upload_table)
    for envs in np.split(np.arange(len(batch.rewards)), config.ppo.minibatches):  # as after a run's first updates
        ppo.runner._pack_inputs(
            "step",
            ppo.build_inputs(view, targets, envs, make_loss_weights(ppo, ppo._config, 0.1)),
        )
    with TransferRecorder() as uploads:
        step_results = ppo.optimise(view, targets, make_loss_weights(ppo, ppo._config, 0.1))
    assert {tensor.device for tensor in [*optimizer_tensors, *(result.values for result in step_results)]} == {meta}
    assert len(uploads.shapes) == len(step_results) == config.ppo.epochs * config.ppo.minibatches
    assert len(set(uploads.shapes)) <= 2
    with TransferRecorder() as downloads:
        get_module_arrays(ppo.policy)
    assert len(downloads.shapes) == 1


@pytest.fixture
def mock_gpu(monkeypatch):
    """Return a function that installs a mock GPU, whose trial result is `transform_result(cpu_result)`."""

    def install_mock(transform_result):
        step = gpu_trial._time_gradient_step

        def time_mock_step(sample, spaces, device):
            on_cpu = step(sample, spaces, torch.device("cpu"))._replace(seconds=0.01)
            return on_cpu if device.type == "cpu" else transform_result(on_cpu)

        monkeypatch.setattr(configure, "has_nvidia_driver", lambda: True)
        monkeypatch.setattr(gpu_trial, "get_gpu_error", lambda name: None)
        monkeypatch.setattr(gpu_trial, "get_device_name", lambda device: "a card")
        monkeypatch.setattr(gpu_trial, "_time_gradient_step", time_mock_step)

    return install_mock


def raise_cuda_error(*_, **__):
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore advice")


@pytest.mark.parametrize(
    ("transform_result", "device", "reason"),
    [
        (lambda step: step._replace(seconds=0.002), "cuda", "2.0 ms on a card and 10.0 ms on the CPU"),
        (lambda step: step._replace(seconds=0.02), "cpu", "20.0 ms on a card"),
        (lambda step: gpu_trial.TrialResult(step.gradient * 1.1, 0.002), "cpu", "differed"),
        (lambda step: gpu_trial.TrialResult(step.gradient * np.nan, 0.002), "cpu", "differed"),
        (raise_cuda_error, "cpu", "no kernel image"),
    ],
)
def test_auto_selects_only_a_correct_and_faster_gpu_and_logs_the_reason(
    transform_result, device, reason, mock_gpu, caplog
):
    mock_gpu(transform_result)
    with caplog.at_level(logging.INFO):
        assert configure.resolve_config(make_small_config(run={"device": "auto"})).run.device == device
    assert reason in caplog.text


def test_a_listed_but_unusable_gpu_is_an_error_before_the_run_is_created(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    with pytest.raises(InputError, match=r"no kernel image .* device\. Use --device cpu\.$"):
        train(make_small_config(run={"device": "cuda"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_resolved_device_is_recorded(tmp_path):
    result = train_serially(tmp_path / "run", make_small_config(run={"steps": 1, "device": "auto"}))
    device = RunDir(result.run_dir).read_config().run.device
    assert device in ("cpu", "cuda") and result.summary["device"].startswith(device)


@requires_cuda
@pytest.mark.parametrize("agent", [*AGENTS, PLUGIN_AGENT], ids=str)
@parametrize_task
def test_cpu_and_gpu_updates_agree(task, agent):
    if task == "Cockpit-v0" and agent["method"] == "vsmm-frequency":
        task = "memory"
    config, batches, on_cpu, on_gpu = make_learners_and_batches(task, agent, "cuda", 4)
    (metrics, mean), (gpu_metrics, gpu_mean) = (run_updates(config, batches, ppo) for ppo in (on_cpu, on_gpu))
    assert agent is PLUGIN_AGENT or {name for (name, _), graph in on_gpu.runner._graphs.items() if graph} >= {"step"}
    assert gpu_metrics == pytest.approx(metrics, rel=0.02, abs=0.01)
    assert np.linalg.norm(gpu_mean - mean) < gpu_trial.TOLERANCE * np.linalg.norm(mean)
    for batch in batches:
        np.testing.assert_allclose(
            on_gpu.compute_pre_update_outputs(*batch)[1:],
            on_cpu.compute_pre_update_outputs(*batch)[1:],
            rtol=2e-3,
            atol=0.03,
        )


@requires_cuda
def test_cpu_and_gpu_autoencoders_agree():
    frames = make_frames(np.random.default_rng(0).integers(256, size=(5, 36, 36, 3), dtype=np.uint8))
    config, errors = make_small_config(novelty={"source": "autoencoder"}), []
    for device in ("cpu", "cuda"):
        source = make_source(config, make_image_spaces((36, 36, 3)), device=device)
        before = source.score(1, [], frames, np.arange(5))[0]
        source.learn()
        errors.append((before, source.compute_novelty([], frames)))
    for (on_cpu, on_gpu), tolerance in zip(zip(*errors, strict=True), (1e-3, 1e-2), strict=True):
        np.testing.assert_allclose(on_cpu, on_gpu, rtol=tolerance)  # Adam's first step magnifies rounding


@requires_cuda
@parametrize_agent
def test_gradient_steps_do_not_synchronise_with_the_host(agent):
    ppo, batch, digests = make_learner_and_batch(make_small_config(agent=agent, ppo={"inverse": 0.1}), "cuda")
    ppo.runner = PackedRunner(torch.device("cuda"))  # no CUDA graphs: capturing one synchronises
    pre_update = ppo.compute_pre_update_outputs(batch, digests)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step_results = ppo.optimise(
            pre_update.view,
            compute_targets(ppo, pre_update),
            make_loss_weights(ppo, ppo._config, 0.1),
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.values.isfinite().all() for result in step_results)


@requires_cuda
def test_a_checkpoint_moves_between_cpu_and_gpu(tmp_path):
    config = make_small_config(run={"steps": 1024, "device": "cuda"}, novelty={"source": "autoencoder"})
    run = train_serially(tmp_path / "run", config).run_dir
    for steps, device in ((2048, "cpu"), (40_960, "cuda")):
        result = resume(run, steps, Placement(serial=True), changes={"run": {"device": device}})
        assert result.summary["steps"] == steps and result.summary["device"].startswith(device)
    assert evaluate(run)["success_rate"] > 0.9


@requires_cuda
def test_a_study_starts_no_more_runs_than_fit_in_gpu_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**30, 2**36))
    text = "seeds = 2\n[base]\nrun = {steps = 1, device = 'cuda'}\neval.every = 0\n"
    (path := tmp_path / "study.toml").write_text(text)
    running_counts = []
    assert (
        run_study(path, tmp_path / "out", 2, on_progress=lambda done, total, runs: running_counts.append(len(runs)))
        == 0
    )
    assert max(running_counts) == 1


@pytest.mark.parametrize(
    ("device", "core_count", "expected"), [("cpu", 16, 4), ("cuda", 16, 14), ("cuda", 64, 16), ("cuda", 2, 1)]
)
def test_a_gpu_learner_gets_more_actors(monkeypatch, device, core_count, expected):
    monkeypatch.setattr(configure, "get_cpu_count", lambda: core_count)
    monkeypatch.setattr(configure, "_resolve_device", lambda *_: device)
    assert configure.resolve_config(configure.configure({"task": {"name": "distractor"}})).run.actors == expected
