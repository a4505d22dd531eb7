"""Prints the result of `vsmm explain`."""

from typing import Any

from .output import describe_checkpoint, format_estimate

MIN_LISTED_SHARE = 0.05
FRAME_ROWS = {"emptied": "causes removed", "others_emptied": "others removed", "swapped": "causes swapped"}


def print_explanation(result: dict[str, Any]) -> None:
    episodes = f"{result['episodes']:,} fresh episodes"
    print(f"{result['method']} at {describe_checkpoint(result)}, on {episodes}; 95% intervals:")
    _print_table(result)
    if not result["without_memory"]:
        print(f"The method {result['method']} has no memory, so there is nothing to remove or swap.")
        return
    if result["repeated_share"] not in (None, 1):
        print(
            f"Only {result['repeated_share']:.0%} of the episodes repeat from their seed and actions. "
            "Rows with `flipped` leave out the others."
        )
    _print_causes(result["causes"])


def _print_table(result: dict[str, Any]) -> None:
    rows = {"intact": result["intact"]} | ({"emptied": result["without_memory"]} if result["without_memory"] else {})
    if result["frames"]:
        rows |= {name: result["frames"][key] for key, name in FRAME_ROWS.items()}
    for slot in result["slots"]:
        rows |= {f"slot {slot['slot']} {intervention}": slot[intervention] for intervention in ("emptied", "swapped")}
    flip_header = "flipped" if len(rows) > 2 else ""
    print(f"  {'memory':<18}{'success':<25}{'return':<26}{'out of time':<13}{flip_header}".rstrip())
    for name, row in rows.items():
        if row is None:
            reason = "no episode repeats" if result["repeated_share"] == 0 else f"nothing to {_get_verb(name)}"
            print(f"  {name:<18}inconclusive: {reason}")
            continue
        success = format_estimate(row["success_rate"], row["success_interval"], ".1%")
        mean_return = format_estimate(row["mean_return"], row["return_interval"], ".3f")
        flipped = format_estimate(row["flip_rate"], row["flip_interval"], ".1%") if "flip_rate" in row else ""
        print(f"  {name:<18}{success:<24} {mean_return:<25} {row['timed_out']:<13.1%}{flipped}".rstrip())


def _get_verb(row_name: str) -> str:
    return "swap" if row_name.endswith("swapped") else "remove"


def _print_causes(causes: dict[str, Any]) -> None:
    verdicts = causes["verdicts"]
    if verdicts["independent"] == 1:
        print("No decision clearly changes with another episode's past, so no step is a cause. Try `vsmm diagnose`.")
        return
    print("Each episode's decision that depends most on its past:")
    print(
        f"  causes found in {verdicts['found']:.0%}, inconclusive in {verdicts['inconclusive']:.0%}, "
        f"independent of the past in {verdicts['independent']:.0%}"
    )
    for title, key, offset in (("causal steps, from 1", "step", 1), ("their ages", "age", 0)):
        entries = [entry for entry in causes[f"{key}s"] if entry["share"] >= MIN_LISTED_SHARE]
        if entries:
            print(f"  {title}: " + ", ".join(f"{entry[key] + offset} ({entry['share']:.0%})" for entry in entries))
    if causes["through_actions"] >= MIN_LISTED_SHARE:
        print(f"  in {causes['through_actions']:.0%} the agent passes the cause on in its own actions")
    if reach := causes["reach"]:
        print(f"  steps that the memory reaches back: {reach['median']:,} in the median, and at most {reach['max']:,}")
