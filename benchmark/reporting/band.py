"""Holds short and unfinished Atari runs against the band, for report.py.

The band is the spread of a JAX version of SPR at each step. It has another network and other
exploration than the official SPR, whose runs have only final scores.
"""

import pickle
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from reporting.curves import read_events
from reporting.formats import Markdown, Number
from reporting.games import PUBLISHED, RANDOM_AND_HUMAN, WHOLE_RUN, game_of
from reporting.methods import Method

CURVES = PUBLISHED["spr_curves"]
STEPS = CURVES["steps"]
RECENT = 5_000  # steps whose training episodes stand for an unfinished run
SIDES = "below", "inside", "above"


class Band(NamedTuple):
    """The 5th, 50th and 95th percentiles of SPR's evaluation scores."""

    low: Any
    median: Any
    high: Any

    def side(self, score: float) -> str:
        if score < self.low:
            return "below"
        return "above" if score > self.high else "inside"


def band_of(game: str) -> Band | None:
    """A list for each percentile, with a value for each of STEPS."""
    found = CURVES["games"].get(game)
    return found and Band(found["p5"], found["p50"], found["p95"])


def band_at(game: str, step: int) -> Band | None:
    """Between two published steps it is interpolated, and beyond them there is none."""
    band = band_of(game)
    if band is None or not STEPS[0] <= step <= STEPS[-1]:
        return None
    return Band(*(round(float(np.interp(step, STEPS, scores)), 1) for scores in band))


def official_spread(game: str) -> Band | None:
    """That of the official SPR's final scores."""
    table = PUBLISHED["tables"]["official"]
    spreads = dict(zip(table["games"], table["ranges"]["SPR"], strict=True))
    return Band(*spreads[game]) if game in spreads else None


def misleads(game: str) -> bool:
    """Whether the band ends with the official SPR's own median outside it."""
    band = band_at(game, WHOLE_RUN)
    official = official_spread(game)
    return bool(band and official and band.side(official.median) != "inside")


def draw_band(ax: Any, game: str, last_step: int = WHOLE_RUN) -> dict[str, Any]:
    """Draws it a little past the last step, to keep a short run legible. Returns the legend."""
    if (band := band_of(game)) is None:
        return {}
    shown = max(sum(step <= last_step for step in STEPS) + 1, 2)
    steps, low, middle, high = (values[:shown] for values in (STEPS, *band))
    area = ax.fill_between(steps, low, high, color="0.9", linewidth=0, zorder=0)
    (line,) = ax.plot(steps, middle, color="0.55", linewidth=1, zorder=1)
    return {"JAX SPR": (area, line)}


def under_way(folder: Path) -> Method | None:
    """An unfinished Atari run, scored by its latest training episodes."""
    import torch  # slow to import, and nothing else in the report needs it

    try:
        args = torch.load(folder / "checkpoint.pt", "cpu", weights_only=True, mmap=True)["args"]
    except (OSError, RuntimeError, KeyError, pickle.UnpicklingError):
        return None  # the report names it as unfinished all the same
    episodes = read_events(folder).get("charts/episodic_return")
    if episodes is None or "action_repeat" in args:
        return None
    steps, scores = episodes
    game = game_of(args["env_id"])
    return Method(
        args["exp_name"],
        "atari",
        scores={game: [scores[steps > steps[-1] - RECENT].mean()]},
        runs={game: [(folder / "checkpoint.pt", {"args": args})]},
        steps=int(steps[-1]),
        unfinished_seed=args["seed"],
    )


def without_final_scores(methods: list[Method]) -> list[Method]:
    """Drops the official final scores if every Atari run is of another length than theirs."""
    own = [method for method in methods if method.kind == "atari" and not method.table]
    if not own or any(method.finished and method.steps == WHOLE_RUN for method in own):
        return methods
    return [method for method in methods if not method.ranges]


def needs_band(method: Method) -> bool:
    """A whole run has the official final scores to go by."""
    return bool(method.runs) and not (method.finished and method.steps == WHOLE_RUN)


def print_on_track(methods: list[Method], out: Markdown) -> None:
    rows = []
    notes = []
    for method in methods:
        for game, scores in sorted(method.scores.items()):
            name = f"{method.shown} on {game}, at {method.steps:,} steps"
            if any(run["args"].get("sticky_actions") for _, run in method.runs[game]):
                notes.append(f"{name}, cannot be judged: the band is without sticky actions.")
            elif misleads(game):
                notes.append(
                    f"{game} gets no verdict: the official SPR ends outside the band there."
                )
            elif band := band_at(game, method.steps):
                numbers = [Number(x, digits=1) for x in (median(scores), *band)]
                rows.append((f"{name}: {band.side(median(scores))} the band", numbers))
                random, _ = RANDOM_AND_HUMAN[game]
                if band.side(random) == band.side(median(scores)) == "inside":
                    notes.append(
                        f"{name}, may not have learned: random play, at {random}, is inside too."
                    )
            else:
                span = f"from {STEPS[0]:,} to {STEPS[-1]:,} steps of the 26 Atari 100k games"
                notes.append(f"{name}, cannot be judged: the band runs {span}.")
    if rows:
        caption = "Each game's median run beside the band, the spread of a JAX SPR at the same step"
        header = ["Run", "Score", "Band's 5%", "Band's median", "Band's 95%"]
        out.table("atari-band", caption, header, rows)
        notes.append(f"The band is of {CURVES['source']}. It is a guide, and not the official SPR.")
    if rows and not all(method.finished for method in methods):
        notes.append(
            "An unfinished run's score is the mean of its training episodes in its last"
            f" {RECENT:,} steps, which explore and so tend to score less than an evaluation."
        )
    out.notes(notes)
