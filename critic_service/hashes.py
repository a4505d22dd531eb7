"""64-bit hashes that map similar frames to the same count."""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_digest

from ..common.data.arrays import Arrays
from ..common.data.frames import Frames
from ..common.data.images import convert_to_rgb
from ..common.data.spaces import ObservationComponent

PLANE_COUNT = 12


def compute_perceptual_hash(image: np.ndarray) -> bytes:
    import imagehash  # imports SciPy, which exact counting does not need
    from PIL import Image

    has_byte_range = image.dtype == np.uint8 and image.max() >= 32
    pixels = convert_to_rgb(image, None if has_byte_range else (image.min(), image.max()))
    return np.packbits(
        imagehash.phash(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)).hash
    ).tobytes()


class PerceptualHasher:
    """Images use a perceptual hash. Text and discrete values are hashed exactly.

    Continuous values are hashed by their side of random hyperplanes (SimHash: Charikar, 2002). The hyperplanes are
    sampled once, scaled to the first frames, and stored in `state`.
    """

    def __init__(self, components: Sequence[ObservationComponent]) -> None:
        self._components = components
        self.state: Arrays = {}

    def __call__(self, frames: Frames, index: int) -> bytes:
        hashes = []
        for component, table, row_index in zip(self._components, frames.tables, frames.rows[index], strict=True):
            if component.kind == "numbers":
                hashes.append(self._hash_vector(component, table, table[row_index]))
            else:
                hashes.append(
                    compute_perceptual_hash(table[row_index])
                    if component.kind == "image"
                    else xxh3_64_digest(table[row_index].data)
                )
        return hashes[0] if len(hashes) == 1 else xxh3_64_digest(b"".join(hashes))

    def _hash_vector(self, component: ObservationComponent, table: np.ndarray, values: np.ndarray) -> bytes:
        is_discrete = np.greater(component.codes, 0)
        if not self.state:
            rng, stds = np.random.default_rng(0), table.std(0)
            planes = rng.normal(size=(PLANE_COUNT, len(values))) * ~is_discrete / np.where(stds > 0, stds, 1)
            projection_stds = (table @ planes.T).std(0)
            self.state = {
                "planes": planes,
                "offsets": planes @ table.mean(0) + projection_stds * rng.normal(size=PLANE_COUNT),
            }
        sides = self.state["planes"] @ values > self.state["offsets"]
        return xxh3_64_digest(values[is_discrete].tobytes() + sides.tobytes())
