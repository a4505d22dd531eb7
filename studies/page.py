"""Formats numbers and tables for docs/results.md."""


def format_numbers(values):
    return ", ".join(f"{value:.2f}" for value in values).replace("-0.00", "0.00").replace("-", "−")


def format_steps(count):
    return f"{count / 1e6:.1f}M" if count >= 1e6 else f"{count / 1e3:.0f}k"


def format_table(head, rows):
    return "\n".join(
        "| " + " ".join(f"{cell} |".lstrip() for cell in row) for row in [head, ["---"] * len(head), *rows]
    )
