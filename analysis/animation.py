"""Renders an episode as a GIF, with the layout of the live page's player."""

import io
import math

from PIL import Image, ImageDraw

from ..common.data.frames import Pixels
from .episode import Episode, Step
from .images import load_font, make_image

WIDTH, MARGIN, FRAME_SIZE, GAP, TOP = 720, 24, 252, 12, 76
SLOTS_LEFT, BARS_LEFT, ROW_HEIGHT, MAX_DRAWN_SLOTS = 400, 150, 44, 16
TEXT_COLOUR, MUTED_COLOUR, BORDER_COLOUR, BACKGROUND_COLOUR = "#17202e", "#667085", "#e4e7ec", "#ffffff"
PUSH_COLOUR, NOVELTY_COLOUR = "#e8710a", "#7c5cd6"
OUTCOME_COLOURS = {"success": "#15803d", "failure": "#c62828"}

Box = tuple[float, float, float, float]


class Painter:
    def __init__(self, episode: Episode) -> None:
        self._episode, steps = episode, episode.steps
        # Per bar row: name, colour, values, and the values of the minimum and the maximum bar height.
        self._rows: list[tuple[str, str, list[float], float, float]] = []
        if episode.pushes == "chosen":
            self._rows.append(("push probability", PUSH_COLOUR, [step.push_probability for step in steps], 0, 1))
        if novelty := episode.novelty:
            self._rows.append(
                ("novelty", NOVELTY_COLOUR, [novelty[step.frame] for step in steps], min(novelty), max(novelty))
            )
        self._background = Image.new(
            "RGB", (WIDTH, TOP + FRAME_SIZE + 44 + ROW_HEIGHT * len(self._rows)), BACKGROUND_COLOUR
        )
        self._draw = ImageDraw.Draw(self._background)
        self._draw_text(MARGIN, 26, _truncate_text(episode.title, WIDTH - 2 * MARGIN - 210), TEXT_COLOUR, 15, bold=True)
        self._draw_text(MARGIN, TOP - 16, "Sees")
        self._draw_text(SLOTS_LEFT, TOP - 16, "Remembers" if steps[0].reads is None else "Attention")
        for row, (name, *_) in enumerate(self._rows):
            self._draw_text(MARGIN, TOP + FRAME_SIZE + 38 + row * ROW_HEIGHT, name, size=12)
            self._draw_bars(row, range(len(steps)), BORDER_COLOUR)

    def render_step(self, time: int) -> Image.Image:
        """Render step `time`. Call with 0, 1, 2, ... in order: coloured bars accumulate on the background."""
        episode, step = self._episode, self._episode.steps[time]
        self._draw = ImageDraw.Draw(self._background)
        for row, (_, colour, *_) in enumerate(self._rows):
            self._draw_bars(row, range(time, time + 1), colour)
        self._image = self._background.copy()
        self._draw = ImageDraw.Draw(self._image)
        self._draw_frame(
            episode.frames[step.frame], (MARGIN, TOP, FRAME_SIZE, FRAME_SIZE), PUSH_COLOUR if step.pushed else None
        )
        self._draw_decision(step)
        (self._draw_slots if step.reads is None else self._draw_attention)(step)
        for row, (_, colour, values, *_) in enumerate(self._rows):
            self._draw_text(
                MARGIN, TOP + FRAME_SIZE + 55 + row * ROW_HEIGHT, f"{values[time]:.3f}", colour, 14, bold=True
            )
        if time + 1 < len(episode.steps):
            self._draw_text(WIDTH - MARGIN, 26, f"step {time + 1} of {len(episode.steps)}", anchor="rm")
        else:
            outcome_text = f"{episode.outcome}, return {episode.total_reward:.3g}"
            self._draw_text(
                WIDTH - MARGIN,
                26,
                outcome_text,
                OUTCOME_COLOURS.get(episode.outcome, MUTED_COLOUR),
                anchor="rm",
                bold=True,
            )
        return self._image

    def _draw_decision(self, step: Step) -> None:
        x, y = (MARGIN + FRAME_SIZE + SLOTS_LEFT) / 2, TOP + FRAME_SIZE / 2
        self._draw_text(
            x, y + 56, _truncate_text(f"action {self._episode.format_action(step.action)}", 130), anchor="mm"
        )
        if step.slots:
            arrow = [(-36, -6), (12, -6), (12, -18), (38, 0), (12, 18), (12, 6), (-36, 6)]
            self._draw.polygon([(x + dx, y + dy) for dx, dy in arrow], PUSH_COLOUR if step.pushed else BORDER_COLOUR)
            label, colour = ("push", PUSH_COLOUR) if step.pushed else ("skip", MUTED_COLOUR)
            self._draw_text(x, y - 36, label, colour, 17, anchor="mm", bold=step.pushed)
        if step.dropped is not None:
            self._draw_text(x, y + 76, f"drops step {step.dropped + 1}", anchor="mm")

    def _draw_slots(self, step: Step) -> None:
        steps, drawn_slots, width = self._episode.steps, step.slots[:MAX_DRAWN_SLOTS], WIDTH - MARGIN - SLOTS_LEFT
        if not drawn_slots:
            self._draw_text(SLOTS_LEFT, TOP + FRAME_SIZE / 2, "This method has no slots.")
            return
        if len(drawn_slots) < len(step.slots):
            self._draw_text(
                WIDTH - MARGIN, TOP - 16, f"first {len(drawn_slots)} of {len(step.slots)} slots", anchor="rm"
            )
        columns = math.ceil(math.sqrt(len(drawn_slots)))
        rows = math.ceil(len(drawn_slots) / columns)
        side = min((width + GAP) // columns - GAP, (FRAME_SIZE + 22) // rows - 22)
        for slot, source_step in enumerate(drawn_slots):
            x, y = SLOTS_LEFT + slot % columns * (side + GAP), TOP + slot // columns * (side + 22)
            caption = "empty" if source_step is None else f"step {source_step + 1}"
            if source_step is None:
                self._draw.rounded_rectangle((x, y, x + side - 1, y + side - 1), 6, outline=BORDER_COLOUR, width=2)
            else:
                self._draw_frame(self._episode.frames[steps[source_step].frame], (x, y, side, side))
            self._draw_text(x, y + side + 11, f"slot {slot}: {caption}" if side > 100 else caption, size=11)

    def _draw_attention(self, step: Step) -> None:
        """Draw the four most attended frames, each with a bar for its attention weight."""
        filled_count, side = sum(source_step is not None for source_step in step.slots), (FRAME_SIZE + 22) // 2 - 22
        self._draw_text(WIDTH - MARGIN, TOP - 16, f"{filled_count} of {len(step.slots)} slots filled", anchor="rm")
        for rank, (source_step, weight) in enumerate((step.reads or [])[:4]):
            x, y = SLOTS_LEFT + rank % 2 * (side + 4 * GAP), TOP + rank // 2 * (side + 22)
            self._draw_frame(self._episode.frames[self._episode.steps[source_step].frame], (x, y, side, side))
            self._draw.rectangle((x + side + 4, y, x + side + 12, y + side - 1), BORDER_COLOUR)
            self._draw.rectangle(
                (x + side + 4, y + (side - 1) * (1 - weight), x + side + 12, y + side - 1), PUSH_COLOUR
            )
            self._draw_text(x, y + side + 11, f"step {source_step + 1}: {weight:.0%}", size=11)

    def _draw_frame(self, frame: Pixels, box: Box, outline: str | None = None) -> None:
        left, top, width, height = box
        zoom = min(width / frame.shape[1], height / frame.shape[0])
        scaled_width, scaled_height = max(1, round(frame.shape[1] * zoom)), max(1, round(frame.shape[0] * zoom))
        x, y = round(left + (width - scaled_width) / 2), round(top + (height - scaled_height) / 2)
        resampling = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX
        self._image.paste(make_image(frame).resize((scaled_width, scaled_height), resampling), (x, y))
        if outline:
            self._draw.rectangle((x - 4, y - 4, x + scaled_width + 3, y + scaled_height + 3), outline=outline, width=4)

    def _draw_bars(self, row: int, times: range, colour: str) -> None:
        _, _, values, low, high = self._rows[row]
        pitch, baseline = (WIDTH - MARGIN - BARS_LEFT) / len(values), TOP + FRAME_SIZE + 64 + row * ROW_HEIGHT
        for time in times:
            height, x = 2 + 30 * ((values[time] - low) / (high - low) if high > low else 1), BARS_LEFT + time * pitch
            self._draw.rectangle((x, baseline - height, x + pitch * 0.8, baseline), colour)

    def _draw_text(
        self,
        x: float,
        y: float,
        text: str,
        colour: str = MUTED_COLOUR,
        size: int = 13,
        anchor: str = "lm",
        bold: bool = False,
    ) -> None:
        self._draw.text((x, y), text, colour, load_font(size, bold), anchor)


def _truncate_text(text: str, width: int) -> str:
    """Return `text` as one line, truncated to at most `width` pixels in the title's font."""
    text = " ".join(text[:200].split())
    while load_font(15, True).getlength(text) > width:
        text = text[:-2] + "…"
    return text


def render_gif(episode: Episode) -> bytes:
    painter, step_count = Painter(episode), len(episode.steps)
    step_milliseconds = min(450, max(40, 15_000 // step_count))  # shorter for long episodes
    durations = [step_milliseconds] * step_count
    durations[0], durations[-1] = 1000, 2000
    images = (
        painter.render_step(time).quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
        for time in range(step_count)
    )
    next(images).save(file := io.BytesIO(), "GIF", save_all=True, append_images=images, duration=durations, loop=0)
    return file.getvalue()
