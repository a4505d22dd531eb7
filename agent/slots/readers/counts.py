import torch
from torch import Tensor, nn

from ....common.compute.tensors import take_rows
from ...layers import LOGIT_GAIN

MAX_COUNT = 63
COMPRESSION_SCALE = 4


class CountEmbedding(nn.Module):
    """[...] -> [..., size]: count × a vector, plus a vector for each whole number, interpolated linearly.

    With `is_compressed` the first term grows logarithmically, so that counts beyond those of training do not dominate.
    """

    slope_factors: Tensor

    def __init__(self, size: int, is_compressed: bool = False) -> None:
        super().__init__()
        self.slope = nn.Parameter(0.1 * torch.randn(size))
        self.count_embeddings = nn.Parameter(torch.zeros(MAX_COUNT + 2, size))
        counts = torch.arange(MAX_COUNT + 2.0)[:, None]
        factors = COMPRESSION_SCALE * (counts / COMPRESSION_SCALE).log1p() if is_compressed else counts
        self.register_buffer("slope_factors", factors, persistent=False)

    def forward(self, counts: Tensor) -> Tensor:
        counts = counts.clamp(0, MAX_COUNT)
        floors = counts.detach().nan_to_num().floor()  # a NaN index would crash before divergence is reported
        table = LOGIT_GAIN * self.count_embeddings + self.slope_factors * self.slope
        return torch.lerp(take_rows(table, floors), take_rows(table, floors + 1), (counts - floors)[..., None])
