"""Encoding whole frames, with one built-in encoder per component or one user encoder for all components."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from ...common.compute.inputs import DeviceInputs, HostInputs, Ragged, UploadTable, make_mean_weights
from ...common.compute.tensors import seed_torch, take_rows
from ...common.config.plugin_spec import PluginSpec
from ...common.data.frames import Frames, FrameTable, find_distinct
from ...common.data.gym_spaces import make_observation_space
from ...common.data.spaces import ObservationComponent, Spaces
from ...common.plugins import load_class
from ..layers import initialise_layer
from ..plugins import Encoder, create_plugin, require_shape
from .chunks import CACHE_BYTES, MIN_VECTOR_ROWS, Embed, embed_in_chunks
from .frozen import TRIAL_ROW_COUNT, FrozenCache, find_frozen_modules
from .numbers import NumberEncoder
from .pictures import PictureEncoder, make_image_encoder
from .text import TextEncoder
from .values import convert_to_space_values, observe_frames

PartEncoder = PictureEncoder | TextEncoder | NumberEncoder


class PreparedEncoder(NamedTuple):
    """Encodes subsets of one batch's frames repeatedly."""

    build_inputs: Callable[[np.ndarray], HostInputs]  # takes frame indices
    embed: Callable[[DeviceInputs], Tensor]


def _make_component_encoder(component: ObservationComponent, name: str, size: int) -> PartEncoder:
    if component.kind == "image":
        return make_image_encoder(name, Box(0, 1, component.shape, component.dtype.type), size)
    return TextEncoder(component, size) if component.kind == "text" else NumberEncoder(component, size)


class ComponentEncoder(nn.Module):
    """Encodes each distinct value of each component once. One more layer joins the embeddings of several components."""

    def __init__(self, name: str, spaces: Spaces, size: int) -> None:
        super().__init__()
        self._encoders = [_make_component_encoder(component, name, size) for component in spaces.components]
        self.parts, self.frozen_cache = nn.ModuleList(self._encoders), FrozenCache()
        if len(self.parts) > 1:
            self.join = nn.Sequential(initialise_layer(nn.Linear(len(self.parts) * size, size), 1), nn.LayerNorm(size))

    def _join_embeddings(self, embeddings: Sequence[Tensor]) -> Tensor:
        return self.join(torch.cat(list(embeddings), dim=1)) if len(embeddings) > 1 else embeddings[0]

    def forward(self, parts: Sequence[Tensor]) -> Tensor:
        return self._join_embeddings([encoder(values) for encoder, values in zip(self.parts, parts, strict=True)])

    def observe(self, frames: Frames, visits: np.ndarray, device: torch.device) -> None:
        for encoder, table, row_indices in zip(self._encoders, frames.tables, frames.rows.T, strict=True):
            encoder.observe(torch.from_numpy(table), torch.from_numpy(np.bincount(row_indices, visits)))

    def make_acting_embedder(self, table: FrameTable) -> Callable[[int], Tensor]:
        """Return a function that embeds the frames from index `start` on, which are new since its last call."""
        if len(self.parts) == 1:  # frame indices equal value indices
            return lambda start: _encode_values(self._encoders[0], table.tables[0].values[start:])
        cached_embeddings = [torch.zeros(0) for _ in self.parts]

        def embed(start: int) -> Tensor:
            for index, (encoder, value_table) in enumerate(zip(self.parts, table.tables, strict=True)):
                if new_values := value_table.values[len(cached_embeddings[index]) :]:
                    cached_embeddings[index] = torch.cat(
                        [cached_embeddings[index], _encode_values(encoder, new_values)]
                    )
            return self._join_embeddings(list(map(take_rows, cached_embeddings, np.array(table.rows[start:]).T)))

        return embed

    def prepare_batch(self, frames: Frames, upload_table: UploadTable, thread_count: int) -> PreparedEncoder:
        tables = [upload_table(f"part{index}", table) for index, table in enumerate(frames.tables)]
        embedders = [
            _prepare_embedder(encoder, table, thread_count)
            for encoder, table in zip(self._encoders, tables, strict=True)
        ]

        def build_inputs(indices: np.ndarray) -> HostInputs:
            result: HostInputs = {}
            for index, (table, used_indices) in enumerate(zip(frames.tables, frames.rows[indices].T, strict=True)):
                if len(tables) > 1:
                    row_indices, (used_indices, index_map) = used_indices, find_distinct(used_indices, len(table))
                    result[f"positions{index}"] = Ragged(index_map[row_indices])
                result |= {
                    f"indices{index}": Ragged(used_indices),
                    f"mean_weights{index}": make_mean_weights(len(used_indices)),
                }
            return result

        def embed(inputs: DeviceInputs) -> Tensor:
            parts = [
                embedder(inputs[f"indices{index}"], inputs[f"mean_weights{index}"])
                for index, embedder in enumerate(embedders)
            ]
            if len(parts) == 1:
                return parts[0]
            return self._join_embeddings(
                [take_rows(part, inputs[f"positions{index}"]) for index, part in enumerate(parts)]
            )

        return PreparedEncoder(build_inputs, embed)


def _encode_values(encoder: nn.Module, values: list[np.ndarray]) -> Tensor:
    chunk_size = max(MIN_VECTOR_ROWS if values[0].ndim == 1 else 1, 2 * CACHE_BYTES // values[0].nbytes)
    parts = [
        encoder(torch.from_numpy(np.stack(values[start : start + chunk_size])))
        for start in range(0, len(values), chunk_size)
    ]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _prepare_embedder(encoder: PartEncoder, table: Tensor, thread_count: int) -> Embed:
    if isinstance(encoder, PictureEncoder):
        return encoder.prepare_table(table, thread_count)
    if isinstance(encoder, NumberEncoder):
        return encoder.prepare_table(table)
    return lambda indices, mean_weights: encoder(take_rows(table, indices))


def _make_example_values(component: ObservationComponent, rng: np.random.Generator) -> Tensor:
    """Return TRIAL_ROW_COUNT random values within the component's bounds."""
    low, high = component.bounds[:, :1] if component.kind == "image" else component.bounds
    low = np.maximum(low, np.minimum(high, 0) - 255)
    values = low + (np.minimum(high, low + 255) - low) * rng.random((TRIAL_ROW_COUNT, *component.shape))
    is_float_image = component.kind == "image" and component.dtype != np.uint8
    return torch.from_numpy((values if is_float_image else values.round()).astype(component.dtype))


class UserEncoderAdapter(nn.Module):
    """Each distinct frame is encoded once, always by calling the user's module. Its frozen modules are cached."""

    def __init__(self, name: str, spaces: Spaces, size: int) -> None:
        super().__init__()
        self._spaces, self._size = spaces, size
        self.own = create_plugin(load_class(name, Encoder, "encoder"), make_observation_space(spaces), size)
        self._frozen_modules, self.frozen_cache = list(find_frozen_modules(self.own)), FrozenCache()
        if self._frozen_modules:
            self.frozen_cache = self._create_frozen_cache()

    def _create_frozen_cache(self) -> FrozenCache:
        cache, rng = FrozenCache(), np.random.default_rng(0)
        examples = [_make_example_values(component, rng) for component in self._spaces.components]
        try:
            with seed_torch(0):
                cache.select_modules(self._frozen_modules, lambda rows: self.eval()([x[rows] for x in examples]))
        except Exception:  # the encoder rejects the examples; a real error recurs with real frames
            return FrozenCache()
        return cache

    def train(self, mode: bool = True) -> Self:
        """Frozen modules stay in evaluation mode, so that their batch normalisation statistics are frozen too."""
        super().train(mode)
        for module in self._frozen_modules:
            module.eval()
        return self

    def forward(self, parts: Sequence[Tensor]) -> Tensor:
        embeddings = self.own(convert_to_space_values(self._spaces, parts))
        require_shape(self.own, "forward", embeddings, (len(parts[0]), self._size))
        return embeddings.float()

    def observe(self, frames: Frames, visits: np.ndarray, device: torch.device) -> None:
        if type(self.own).observe is not Encoder.observe:
            for arguments in observe_frames(self._spaces, frames, visits, device):
                self.own.observe(*arguments)

    def make_acting_embedder(self, table: FrameTable) -> Callable[[int], Tensor]:
        self.frozen_cache.read_weights()

        def embed(start: int) -> Tensor:
            parts = zip(*(table[index] for index in range(start, len(table))), strict=True)
            with self.frozen_cache.activate():
                return self([torch.from_numpy(np.stack(values)) for values in parts])

        return embed

    def prepare_batch(self, frames: Frames, upload_table: UploadTable, thread_count: int) -> PreparedEncoder:
        tables = [upload_table(f"part{index}", table) for index, table in enumerate(frames.tables)]
        self.frozen_cache.read_weights()

        def encode(rows: Tensor) -> Tensor:
            with self.frozen_cache.activate():
                return self([table[row_indices] for table, row_indices in zip(tables, rows.T, strict=True)])

        return PreparedEncoder(
            lambda indices: {"component_rows": frames.rows[indices]},
            lambda inputs: embed_in_chunks(encode, inputs["component_rows"], self._spaces.frame_bytes),
        )


def make_encoder(name: str, spaces: Spaces, size: int) -> ComponentEncoder | UserEncoderAdapter:
    return (UserEncoderAdapter if PluginSpec(name).is_user_defined else ComponentEncoder)(name, spaces, size)
