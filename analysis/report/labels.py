"""Converts user-defined condition and variant names to labels that a figure can render."""

import unicodedata
from collections import Counter
from itertools import groupby

from matplotlib import rcParams
from matplotlib.font_manager import FontProperties, findfont, get_font

MAX_LENGTH = 48


def make_drawable_labels(names: list[str]) -> dict[str, str]:
    """Map each name to a label. A name that is too long, lacks glyphs or is ambiguous is prefixed with its number."""
    fonts = [get_font(findfont(FontProperties(family=[family]))) for family in rcParams["font.family"]]

    def has_glyph(character: str) -> bool:
        return character.isprintable() and any(font.get_char_index(ord(character)) for font in fonts)

    texts = [
        "".join("".join(part) if is_drawable else "…" for is_drawable, part in groupby(name, has_glyph))
        for name in names
    ]
    normalised_texts = [" ".join(unicodedata.normalize("NFKC", text).split()) for text in texts]
    counts, labels = Counter(normalised_texts), {}
    for number, (name, text, normalised) in enumerate(zip(names, texts, normalised_texts, strict=True), 1):
        if len(text) > MAX_LENGTH:  # keep the suffix, which distinguishes a grid's points
            text = f"{text[: MAX_LENGTH // 2]}…{text[-MAX_LENGTH // 2 :]}"
        # Some versions of Matplotlib omit a label that starts with "_" from the legend.
        is_plain = text == name and counts[normalised] == 1 and not name.startswith(("#", "_"))
        labels[name] = name if is_plain else f"#{number} {text}"
    return labels
