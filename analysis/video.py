"""Renders an episode as an MP4: the environment's own rendering, beside the layout of the GIF."""

import io
import logging

from PIL import Image

from ..common.errors import RunError
from .animation import BACKGROUND_COLOUR, MARGIN, Painter
from .episode import Episode
from .renderings import RENDERING_SIZE, RenderingRecorder

log = logging.getLogger(__name__)

MIN_SECONDS, MIN_RATE, MAX_RATE = 4, 2, 60  # rates in steps per second


def _add_rendering(panel: Image.Image, jpeg: bytes) -> Image.Image:
    rendering, left = Image.open(io.BytesIO(jpeg)), RENDERING_SIZE[0] + MARGIN
    image = Image.new("RGB", (left + panel.width, panel.height), BACKGROUND_COLOUR)
    image.paste(panel, (left, 0))
    image.paste(rendering, ((left + MARGIN - rendering.width) // 2, (panel.height - rendering.height) // 2))
    return image


def encode_video(episode: Episode, renderings: RenderingRecorder) -> bytes:
    """One video frame per step, at the task's own rate, but slow enough to last MIN_SECONDS."""
    import av

    if renderings.has_failed:
        raise RunError(f"{renderings.note} A .gif needs no rendering.")
    if renderings.note:
        log.warning("%s The video shows only what the agent sees.", renderings.note)
    painter, step_count = Painter(episode), len(episode.steps)
    rate = max(MIN_RATE, round(min(renderings.rate, MAX_RATE, step_count / MIN_SECONDS)))
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", rate, {"crf": "20", "preset": "veryfast"})
        for time in range(step_count):
            image = painter.render_step(time)
            frame = av.VideoFrame.from_image(
                _add_rendering(image, renderings.images[time]) if renderings.images else image
            )
            if not time:
                stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = frame.width, frame.height, "yuv420p"
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
