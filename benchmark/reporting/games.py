"""Knows the games and tasks by any usual spelling, and what has been published for them."""

import json
import re
import unicodedata
from pathlib import Path

from ale_py.roms import get_all_rom_ids

PUBLISHED = json.loads((Path(__file__).parents[1] / "published.json").read_bytes())
SETS = PUBLISHED["sets"]
RANDOM_AND_HUMAN = PUBLISHED["random_and_human"]
WHOLE_RUN = 100_000  # steps, in both benchmarks
SUITE = PUBLISHED["dmc_tasks"]  # {domain: [task, ...]}


def spelling(text: str) -> str:
    """Without case, signs, a suite's prefix or a version: dmc_cup_catch is ballincupcatch."""
    prefix = r"^(ale|atari|dmc|dm_control)[\W_]((visual|vision|state|proprio)[\W_])?"
    plain = re.sub(rf"{prefix}|noframeskip|deterministic|-v\d$|[\W_]", "", text.lower())
    return re.sub("^cup", "ballincup", plain)


TASKS = [f"{domain}-{task}" for domain, tasks in SUITE.items() for task in tasks]
ATARI = {rom.title().replace("_", "") for rom in get_all_rom_ids()} | RANDOM_AND_HUMAN.keys()
NAMES = {spelling(name): name for name in [*sorted(ATARI), *RANDOM_AND_HUMAN, *TASKS]}
NAMES["montezumasrevenge"] = "MontezumaRevenge"
NAMES["upanddown"] = "UpNDown"


def game_of(text: str) -> str:
    """A game's or a task's usual name, or else the text."""
    text = unicodedata.normalize("NFKC", text).strip()
    return NAMES.get(spelling(text), text.removesuffix("NoFrameskip-v4"))


def is_task(name: str) -> bool:
    """True also for a task that a user's own runs add to one of the suite's domains."""
    return name.partition("-")[0] in SUITE
