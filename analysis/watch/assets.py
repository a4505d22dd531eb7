"""The static assets, and the player as a standalone page with its assets inlined."""

import json
import re
from pathlib import Path
from typing import Any

STATIC = Path(__file__).parent / "static"


def render_standalone_page(episode: dict[str, Any]) -> bytes:
    def expand_placeholder(placeholder: re.Match[str]) -> str:
        if placeholder[1] == "episode":  # escape "<", so that no string can close the script element
            return json.dumps(episode, separators=(",", ":")).replace("<", "\\u003c")
        return (STATIC / placeholder[1]).read_text("utf-8")

    return re.sub(r"/\*\{(.+?)\}\*/", expand_placeholder, (STATIC / "replay.html").read_text("utf-8")).encode()
