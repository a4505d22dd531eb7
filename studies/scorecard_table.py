"""Prints the README's table from scorecard.json, which `vsmm benchmark` wrote."""

import json
from pathlib import Path

from page import format_table

from vsmm.analysis.capabilities.scores import build_table

head, *rows = build_table(json.loads(Path(__file__).with_name("scorecard.json").read_text()), has_intervals=False)
print(format_table([head[0], *(f"`{method}`" for method in head[1:])], rows))
