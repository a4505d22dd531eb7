"""Renders frames as images. Non-image components are drawn as text beside the image components."""

import base64
import io
import math
import textwrap
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..common.data.frames import Frame, Pixels
from ..common.data.images import convert_to_rgb
from ..common.data.spaces import Leaf, Spaces

PANEL_SIZE = 192  # in pixels, for a frame with several panels or with text
MAX_TEXT_ENTRIES = 16  # a larger leaf is drawn as a grid of grey cells
BACKGROUND_COLOUR, TEXT_COLOUR = "#f2f4f7", "#17202e"


@cache
def load_font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"  # bundled with matplotlib, so always available
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", name), size)


def make_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def encode_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def encode_png(pixels: Pixels) -> str:
    """Return a data URL."""
    make_image(pixels).save(png := io.BytesIO(), "PNG")
    return encode_data_url(png.getvalue(), "png")


def draw_frames(spaces: Spaces, frames: Sequence[Frame]) -> list[Pixels]:
    """Render `frames`. Images that are not ordinary uint8 are scaled by their value range over all `frames`."""
    panels: list[list[Pixels]] = []  # by panel, then by frame
    texts: list[list[str]] = []  # by paragraph, then by frame
    for index, component in enumerate(spaces.components if frames else ()):
        values = np.stack([frame[index] for frame in frames])
        if component.kind == "image":
            panels.append(_convert_images(values))
        elif component.kind == "text":
            texts.append([row.tobytes().rstrip(b"\0").decode(errors="replace") for row in values])
        else:
            ends = np.cumsum([leaf.size for leaf in component.leaves])
            for leaf, leaf_values in zip(component.leaves, np.split(values, ends[:-1], axis=1), strict=True):
                if leaf.size > MAX_TEXT_ENTRIES:
                    panels.append(_convert_images(_reshape_to_grid(leaf, _normalise_entries(leaf_values))))
                else:
                    texts += _format_entries(leaf, leaf_values)
    if texts:
        panels.append(_render_text_panels(list(zip(*texts, strict=True))))
    return [_tile_panels(frame_panels) for frame_panels in zip(*panels, strict=True)]


def _convert_images(images: np.ndarray) -> list[Pixels]:
    is_ordinary = images.dtype == np.uint8 and images.max() >= 32
    return [convert_to_rgb(image, None if is_ordinary else (images.min(), images.max())) for image in images]


def _format_entries(leaf: Leaf, values: np.ndarray) -> list[list[str]]:
    """[n, entries] -> a labelled line for each entry and row, with enough digits to show the entry's variation."""
    spans = np.ptp(values, axis=0)
    digits = 3 + np.log10(np.abs(values).max(0).clip(spans) / np.where(spans > 0, spans, np.inf) + 1).astype(int)
    labels = [leaf.name + (f"[{index}]" if leaf.size > 1 else "") for index in range(leaf.size)]
    return [
        [f"{label}:\N{NO-BREAK SPACE}" * bool(label) + f"{value:.{count}g}" for value in column]
        for label, column, count in zip(labels, values.T, digits, strict=True)
    ]


def _normalise_entries(values: np.ndarray) -> np.ndarray:
    """Scale [n, entries] to [0, 1]. An outlier entry is scaled by its own range, to keep the others visible."""
    magnitudes = np.abs(values).max(0)
    is_outlier = magnitudes > 100 * np.median(magnitudes[magnitudes > 0]) if magnitudes.any() else magnitudes > 0
    inliers = values[:, ~is_outlier]
    low, high = np.where(is_outlier, [values.min(0), values.max(0)], [[inliers.min()], [inliers.max()]])
    return (values - low) / np.where(high > low, high - low, 1)


def _reshape_to_grid(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    """[n, entries] -> [n, H, W, C]."""
    if len(leaf.shape) > 1:
        return values.reshape(len(values), *leaf.shape[:2], -1)
    side = math.ceil(math.sqrt(leaf.size))
    padded = np.pad(values, [(0, 0), (0, -leaf.size % side)], constant_values=values.min())
    return padded.reshape(len(values), -1, side, 1)


def _render_text_panels(paragraphs_by_frame: Sequence[Sequence[str]]) -> list[Pixels]:
    """All frames get the largest font size at which each paragraph's longest text fits, so the layout is constant."""
    background, size, left, top = Image.new("RGB", (PANEL_SIZE, PANEL_SIZE), BACKGROUND_COLOUR), 0, 0, 0

    def wrap_text(paragraphs: Sequence[str]) -> str:
        width = int(1.7 * PANEL_SIZE / size)
        return "\n".join(line for text in paragraphs for line in textwrap.wrap(text, width, break_long_words=False))

    longest_paragraphs = [max(texts, key=len) for texts in zip(*paragraphs_by_frame, strict=True)]
    for size in (96, 64, 44, 32, 24, 18, 14, 12, 10, 8):
        box = ImageDraw.Draw(background).multiline_textbbox(
            (0, 0), wrap_text(longest_paragraphs), load_font(size), spacing=1
        )
        left, top = (max(4, (PANEL_SIZE - box[axis] - box[axis + 2]) / 2) for axis in (0, 1))
        if max(box[2:]) <= PANEL_SIZE - 8:
            break

    def render_panel(paragraphs: Sequence[str]) -> Pixels:
        draw = ImageDraw.Draw(image := background.copy())
        draw.multiline_text((left, top), wrap_text(paragraphs), TEXT_COLOUR, load_font(size), spacing=1)
        return np.asarray(image)

    return list(map(render_panel, paragraphs_by_frame))


def _tile_panels(panels: Sequence[Pixels]) -> Pixels:
    if len(panels) == 1:
        return panels[0]
    columns = math.ceil(math.sqrt(len(panels)))
    image = Image.new("RGB", (columns * PANEL_SIZE, math.ceil(len(panels) / columns) * PANEL_SIZE), BACKGROUND_COLOUR)
    for index, panel in enumerate(panels):
        zoom = PANEL_SIZE / max(panel.shape[:2])
        size = max(1, round(panel.shape[1] * zoom)), max(1, round(panel.shape[0] * zoom))
        resized = make_image(panel).resize(size, Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX)
        image.paste(
            resized, (index % columns * PANEL_SIZE, index // columns * PANEL_SIZE + (PANEL_SIZE - size[1]) // 2)
        )
    return np.asarray(image)
