"""Novelty from a network (the autoencoder or a plug-in) trained on frames in proportion to their visit counts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..agent import plugins
from ..agent.encoders.chunks import MIN_VECTOR_ROWS
from ..agent.encoders.values import convert_to_space_values, observe_frames
from ..common.compute.devices import choose_device, get_gpu_error
from ..common.compute.optimizer import Adam
from ..common.compute.tensors import get_module_arrays, load_weights, seed_torch, upload_array
from ..common.config import Config
from ..common.config.plugin_spec import PluginSpec
from ..common.data.arrays import Arrays, add_prefix, select_by_prefix
from ..common.data.frames import Frames
from ..common.data.gym_spaces import make_observation_space
from ..common.data.spaces import Spaces
from ..common.plugins import load_class
from .autoencoder import Autoencoder

CHUNK_BYTES = 2**19  # of frames scored at a time, so that their floats stay in the CPU cache


class _PluginNetwork(nn.Module):
    def __init__(self, name: str, spaces: Spaces) -> None:
        super().__init__()
        self._spaces = spaces
        self.own = plugins.create_plugin(
            load_class(name, plugins.NoveltySource, "source of novelty"), make_observation_space(spaces)
        )

    def observe(self, frames: Frames, visits: np.ndarray, device: torch.device) -> None:
        for arguments in observe_frames(self._spaces, frames, visits, device):
            self.own.observe(*arguments)

    def forward(self, components: Sequence[Tensor]) -> Tensor:
        novelty = self.own(convert_to_space_values(self._spaces, components))
        plugins.require_shape(self.own, "forward", novelty, (len(components[0]),))
        return novelty

    def get_metrics(self, mean_novelty: float, device: torch.device) -> dict[str, float]:
        plugin_metrics = plugins.get_plugin_metrics(self.own, device)
        return {name: float(value) for name, value in plugin_metrics.items() if value.isfinite()}


class LearnedSource:
    def __init__(self, config: Config, spaces: Spaces, device: str) -> None:
        if device == "auto" and config.run.device.startswith("cuda") and not get_gpu_error("cuda"):
            device = "cuda"
        settings, self._seed, self._device = config.novelty, config.run.seed, choose_device(device)
        with seed_torch(self._seed):
            network = (
                _PluginNetwork(settings.source, spaces)
                if PluginSpec(settings.source).is_user_defined
                else Autoencoder(spaces, settings.norm)
            )
        self.network, self._sample_count = network.to(self._device).eval(), settings.samples
        is_trainable = any(parameter.requires_grad for parameter in network.parameters())
        self._optimizer = Adam(self.network, settings.learning_rate) if is_trainable else None
        has_images = any(component.kind == "image" for component in spaces.components)
        min_rows = 1 if has_images else MIN_VECTOR_ROWS
        self._chunk_size = max(min_rows, CHUNK_BYTES * (1 if self._device.type == "cpu" else 128) // spaces.frame_bytes)
        self._training_batch: tuple[int, list[np.ndarray], np.ndarray] | None = None

    def _run_network(self, components: list[np.ndarray]) -> Tensor:
        return self.network([upload_array(values, self._device) for values in components])

    @torch.no_grad()
    def compute_novelty(self, digests: Sequence[bytes], frames: Frames) -> np.ndarray:
        chunks = [frames[start : start + self._chunk_size] for start in range(0, len(frames), self._chunk_size)]
        return torch.cat(list(map(self._run_network, chunks))).cpu().numpy().astype(np.float64)

    def score(
        self, batch: int, digests: Sequence[bytes], frames: Frames | None, visits: np.ndarray
    ) -> tuple[np.ndarray, dict[str, float]]:
        assert frames is not None
        with seed_torch(self._seed + batch, self._device), torch.no_grad():
            self.network.observe(frames, visits, self._device)
            novelty, frequencies = self.compute_novelty(digests, frames), visits / visits.sum()
        # Uniform sampling of distinct frames would remove the frequency imbalance that the error measures.
        sample_counts = np.random.default_rng([self._seed, batch]).multinomial(self._sample_count, frequencies)
        self._training_batch = (
            batch,
            frames[sample_counts > 0],
            (sample_counts[sample_counts > 0] / sample_counts.sum()).astype(np.float32),
        )
        return novelty, self.network.get_metrics(float(novelty @ frequencies), self._device)

    def learn(self) -> None:
        training_batch, self._training_batch = self._training_batch, None
        if training_batch is None or self._optimizer is None:
            return
        batch, components, weights = training_batch
        self.network.train()
        with seed_torch(self._seed + batch, self._device):
            loss = self._run_network(components).float() @ upload_array(weights, self._device)
            for plugin in plugins.find_plugins(self.network):
                loss = plugins.add_extra_loss(loss, plugin)
            if loss.requires_grad:
                self._optimizer.step(loss)
        self.network.eval()

    def snapshot(self, batch: int) -> Arrays:
        optimizer = self._optimizer.snapshot() if self._optimizer else {"steps": np.zeros(())}
        return add_prefix("network", get_module_arrays(self.network)) | add_prefix("optimizer", optimizer)

    def restore(self, batch: int, state: Arrays | None) -> None:
        if state is not None:
            load_weights(self.network, select_by_prefix("network", state))
            if self._optimizer:
                self._optimizer.restore(select_by_prefix("optimizer", state))

    def close(self) -> None:
        """No-op: there are no external resources."""
