"""A frozen ImageNet ResNet-18 as the encoder. It needs `pip install timm`, and downloads the weights on first use.

vsmm train --set agent.encoder=pretrained_encoder:FrozenResNet --stop-at 0.95
"""

import timm
import torch
from torch import nn

from vsmm.agent import Encoder


class FrozenResNet(Encoder):
    """For one RGB image of bytes, with its channels last."""

    def __init__(self, space, size):
        super().__init__()
        # A frozen submodule runs once for each distinct frame, in evaluation mode. Only the head is trained.
        self.backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).requires_grad_(False)
        self.head = nn.Sequential(nn.Linear(self.backbone.num_features, size), nn.LayerNorm(size))
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(self.backbone.pretrained_cfg[name]))

    def forward(self, values):
        return self.head(self.backbone(((values - self.mean) / self.std).permute(0, 3, 1, 2)))
