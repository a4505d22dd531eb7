"""Captures the environment's own rendering of an episode."""

import io
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from ctypes.util import find_library
from importlib import import_module

import numpy as np
from PIL import Image, ImageOps

from ..common.errors import RunError
from ..envs.stepping.pool import Pool

RENDERING_SIZE = 480, 324
DEFAULT_RATE = 30  # steps per second


@contextmanager
def _use_headless_backend() -> Iterator[None]:
    """MuJoCo's default needs a display. OSMesa comes first, since EGL may be installed without a device."""
    is_needed = "mujoco" in sys.modules and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")))
    if not (library := is_needed and next(filter(find_library, ("OSMesa", "EGL")), None)):
        yield
        return
    with suppress(ImportError):  # torch imports it lazily, which crashes once Mesa has loaded its own LLVM
        import_module("triton")
    os.environ["MUJOCO_GL"] = library.lower()
    try:
        yield
    finally:
        del os.environ["MUJOCO_GL"]


class RenderingRecorder:
    """It skips steps so that n of them take at most `time_scale` × √n seconds. `note` says why it has no images."""

    def __init__(self, time_scale: float = math.inf, quality: int = 95) -> None:
        self.images: dict[int, bytes] = {}  # by step, as JPEG, since a thousand raw images take half a gigabyte
        self.rate, self.has_failed, self.note = DEFAULT_RATE, False, ""
        self._time_scale, self._quality, self._seconds = time_scale, quality, 0.0

    def capture(self, pool: Pool, step: int) -> None:
        """Call once for each step, before the action."""
        if self.note or self._seconds > self._time_scale * math.sqrt(step + 1):
            return
        start_time = time.monotonic()
        try:
            with nullcontext() if step else _use_headless_backend():
                pixels = np.asarray(pool.render())
        except RunError as error:
            self.has_failed = True
            self.note = f"{error}\nRendering failed. Without a display MuJoCo needs OSMesa (libosmesa6) or EGL."
            return
        pixels = pixels[0] if pixels.ndim == 4 else pixels
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (3, 4):
            self.images, self.note = {}, "The environment renders no RGB image."
            return
        is_small = pixels.shape[0] * 2 < RENDERING_SIZE[1]
        resampling = Image.Resampling.NEAREST if is_small else Image.Resampling.BILINEAR
        image = ImageOps.contain(Image.fromarray(pixels[..., :3]), RENDERING_SIZE, resampling)
        image.save(file := io.BytesIO(), "JPEG", quality=self._quality)
        self.images[step], self.rate = file.getvalue(), pool.first_env.metadata.get("render_fps") or DEFAULT_RATE
        self._seconds += (time.monotonic() - start_time) * bool(step)  # the first call starts the renderer
