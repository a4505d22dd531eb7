"""Vectors and discrete values."""

import numpy as np
import torch
from torch import Tensor, nn

from ...common.compute.tensors import take_rows
from ...common.data.spaces import MIN_LONG_VECTOR, ObservationComponent
from ..layers import Dense, OneHot, initialise_layer
from .chunks import Embed
from .moments import Moments

HIDDEN_SIZE = 128


class Features(nn.Module):
    """[n, entries] -> [n, size]: discrete entries one-hot, continuous ones standardised by running statistics."""

    lower_bounds: Tensor
    continuous_indices: Tensor

    def __init__(self, component: ObservationComponent) -> None:
        super().__init__()
        continuous_indices = np.flatnonzero(np.equal(component.codes, 0))
        resolutions = [2**-23 if leaf.dtype == "float32" else 2**-52 for leaf in component.leaves]
        resolution = np.repeat(resolutions, [leaf.size for leaf in component.leaves])[continuous_indices]
        self.one_hot, self.moments = OneHot(component.codes), Moments(len(continuous_indices), resolution)
        self.size = self.one_hot.size + len(continuous_indices)
        self.register_buffer(
            "lower_bounds", torch.tensor(np.where(component.codes, component.bounds[0], 0)), persistent=False
        )
        self.register_buffer("continuous_indices", torch.from_numpy(continuous_indices), persistent=False)

    def _select_continuous(self, values: Tensor) -> Tensor:
        return values.index_select(1, self.continuous_indices.to(values.device)) if self.one_hot.size else values

    def observe(self, values: Tensor) -> None:
        if len(self.continuous_indices):
            self.moments.observe(self._select_continuous(values))

    def forward(self, values: Tensor) -> Tensor:
        if not self.one_hot.size:
            return self.moments(values)
        continuous_features = [self.moments(self._select_continuous(values))] if len(self.continuous_indices) else []
        return torch.cat([self.one_hot(values - self.lower_bounds), *continuous_features], dim=1)


class NumberEncoder(nn.Module):
    def __init__(self, component: ObservationComponent, size: int) -> None:
        super().__init__()
        self.features = Features(component)
        layer_type = Dense if self.features.size >= MIN_LONG_VECTOR else nn.Linear
        first_layer = initialise_layer(layer_type(self.features.size, HIDDEN_SIZE))
        # Without a bias, LayerNorm would make x and 2x the same.
        nn.init.normal_(first_layer.bias, std=float(first_layer.weight.detach().std()))
        self.layers = nn.Sequential(
            first_layer, nn.ReLU(), initialise_layer(nn.Linear(HIDDEN_SIZE, size)), nn.LayerNorm(size)
        )

    def observe(self, values: Tensor, visits: Tensor) -> None:
        self.features.observe(values)

    def forward(self, values: Tensor) -> Tensor:
        return self.layers(self.features(values))

    def prepare_table(self, table: Tensor) -> Embed:
        """`forward` for any rows of a batch's `table`. On the CPU their features are computed only once."""
        if not table.is_cpu:  # a CUDA graph rereads the table for each batch
            return lambda indices, mean_weights: self(take_rows(table, indices))
        features = self.features(table).to(getattr(self.layers[0], "precision", torch.float32))
        return lambda indices, mean_weights: self.layers(take_rows(features, indices))
