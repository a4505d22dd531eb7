"""Memories, encoders and novelty sources written as user plug-ins."""

import torch
from torch import nn

from vsmm.agent import Encoder, Memory, NoveltySource
from vsmm.agent.encoders.pictures import PictureEncoder


class Cell(Memory):
    """Has dropout, a frozen and an unused layer, a learned initial state, a step counter and an extra loss."""

    def __init__(self, input_size, width=32):
        super().__init__()
        self.output_size = width
        self.read, self.dropout = nn.GRUCell(input_size, width), nn.Dropout(0.1)
        self.frozen, self.unused = nn.Linear(width, width).requires_grad_(False), nn.Linear(2, 2)
        self.start, self.loss_parameter = nn.Parameter(torch.full((width,), 0.1)), nn.Parameter(torch.zeros(()))

    def initial(self, n):
        return {"slot_frame_indices": self.start.expand(n, -1), "steps": torch.zeros(n, dtype=torch.int64)}

    def step(self, x, state):
        hidden = self.read(self.dropout(x), state["slot_frame_indices"])
        return hidden + self.frozen(hidden), {"slot_frame_indices": hidden, "steps": state["steps"] + 1}

    def extra_loss(self):
        return (self.loss_parameter - 1) ** 2

    def metrics(self):
        return {"loss_parameter": self.loss_parameter, "is.training": float(self.training), "undefined": float("nan")}


class Delay(Memory):
    """Returns one state tensor under another key in the next state."""

    def __init__(self, input_size):
        super().__init__()
        self.output_size = input_size

    def initial(self, n):
        return dict.fromkeys(("last", "before"), torch.zeros(n, self.output_size))

    def step(self, x, state):
        return state["before"], {"last": x, "before": state["last"]}


class Flat(Encoder):
    row_count = 0

    def __init__(self, space, size):
        super().__init__()
        self.space = space
        self.layers = nn.Sequential(nn.Linear(36 * 3, size), nn.LayerNorm(size))

    def forward(self, values):
        assert values.shape[1:] == self.space.shape and values.dtype == torch.uint8
        Flat.row_count += len(values)
        return self.layers(values[:, 3::6, 3::6].flatten(1) / 127.5 - 1)


class Reporting(Encoder):
    def __init__(self, space, size):
        super().__init__()
        self.linear = nn.Linear(36, size)

    def forward(self, values):
        return self.linear(values.flatten(1) / 255)

    def metrics(self):
        return {"norm": self.linear.weight.norm()}


class Mirrored(PictureEncoder):
    def forward(self, values):
        return super().forward(255 - values)


class Distilled(NoveltySource):
    """Random network distillation."""

    def __init__(self, space):
        super().__init__()
        self.target, self.predictor = nn.Linear(36 * 3, 8).requires_grad_(False), nn.Linear(36 * 3, 8)
        self.register_buffer("visits", torch.zeros((), dtype=torch.int64))

    def observe(self, values, visits):
        self.visits += visits.sum()

    def forward(self, values):
        x = values[:, 3::6, 3::6].flatten(1) / 127.5 - 1
        return (self.predictor(x) - self.target(x)).square().mean(1)

    def metrics(self):
        return {"visits": self.visits}


class Bright(NoveltySource):
    def __init__(self, space):
        super().__init__()

    def forward(self, values):
        return values.flatten(1).float().mean(1)


class Narrow(Cell):
    def step(self, x, state):
        output, state = super().step(x, state)
        return output[:, 1:], state


class Broken(Flat):
    def forward(self, values):
        return values.misspelt


class Backbone(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(channels, 8, 3), nn.BatchNorm2d(8)

    def forward(self, images):
        FrozenBackbone.on_backbone_call(self, images)
        return {"means": self.norm(self.convolution(images)).relu().mean((2, 3))}


class FrozenBackbone(Encoder):
    """For RGB images with their channels last, or a Dict with a `colour` image."""

    on_backbone_call = staticmethod(lambda module, images: None)

    def __init__(self, space, size):
        super().__init__()
        self.backbone, self.head = Backbone(3).requires_grad_(False), nn.Linear(8, size)

    def scale_images(self, values):
        return (values["colour"] if isinstance(values, dict) else values.permute(0, 3, 1, 2)) / 255

    def forward(self, values):
        return self.head(self.backbone(self.scale_images(values))["means"])


class FrozenEncoder(FrozenBackbone):
    def __init__(self, space, size):
        super().__init__(space, size)
        self.requires_grad_(False)


class HookedBackbone(FrozenBackbone):
    """Reads an inner layer, which a cached call would skip."""

    def __init__(self, space, size):
        super().__init__(space, size)
        self.backbone.convolution.register_forward_hook(lambda module, inputs, output: setattr(self, "inner", output))

    def forward(self, values):
        self.backbone(self.scale_images(values))
        return self.head(self.inner.amax((2, 3)))


class AdaptedBackbone(FrozenBackbone):
    """Its gradient must pass through the frozen module."""

    def __init__(self, space, size):
        super().__init__(space, size)
        self.gain = nn.Parameter(torch.ones(()))

    def scale_images(self, values):
        return self.gain * super().scale_images(values)
