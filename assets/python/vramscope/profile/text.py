"""A profile in a few lines, for a job's own output. `vramscope peak` prints all of it."""

from __future__ import annotations

from typing import Any

from .._runtime.units import size

_PHASES = {
    "forward": " in a forward pass",
    "backward": " in a backward pass",
    "optimizer": " in the optimizer",
}
_MOST_ROWS = 5


def for_standard_error(profile: dict[str, Any], pid: int, path: str) -> str:
    (_, first), *rest = lines(profile)
    texts = [f"vramscope: {pid}: {first}", *(f"{figure or '':>11}  {words}" for figure, words in rest)]
    texts.append(f"{'':>11}  `vramscope peak {path}` has more.")
    # Names come from the job, so nothing in them may steer a terminal.
    return "".join("".join(each if each.isprintable() else "?" for each in text) + "\n" for text in texts)


def lines(profile: dict[str, Any]) -> list[tuple[str | None, str]]:
    """Each has a figure or None, and then words."""
    live, batch = profile["peak"]["live"], profile["batch"]
    kinds = ", ".join(
        f"{kind} {size(count)}" for kind, count in profile["by_kind"].items() if count * 100 > live
    )
    found: list[tuple[str | None, str]] = []
    what = f"{size(live)}{_PHASES.get(profile['phase'], '')}{': ' * bool(kinds)}{kinds}."
    if (profile["counter_peak"] or 0) > 1.01 * live:
        found.append(
            (None, f"The peak is {size(profile['counter_peak'])}, at a moment that was not recorded.")
        )
    elif not profile.get("is_whole", True):
        found.append((None, "The peak is not known, since only the last of many allocations were kept."))
    found.append((None, f"The highest that was recorded is {what}" if found else f"The peak is {what}"))
    for row in profile["rows"][:_MOST_ROWS]:
        shape = f" {_times(row)}{row['shape']}" if row["shape"] else ""
        place = f" at {row['file'].rpartition('/')[2]}:{row['line']}" if row["file"] else ""
        found.append((size(row["bytes"]), f"{row['kind']}: {row['name'] or 'unnamed'}{shape}{place}"))
    if profile["is_in_evaluation"]:
        found.append((None, "No backward pass follows that pass, as in an evaluation."))
    if batch["fits"]:
        where = " in the system memory that is available" if batch.get("unified") else ""
        where = " in its memory fraction" if batch.get("limited") else where
        found.append((None, f"The batch is {batch['size']}, and up to {batch['fits']} would fit{where}."))
    found += [
        (size(remedy["needs"]), f"would be the peak: {remedy['text']}") for remedy in profile["remedies"]
    ]
    return found


def _times(row: dict[str, Any]) -> str:
    return f"{row['of_shape']}×" if row["of_shape"] > 1 else ""  # noqa: RUF001
