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
DOMAINS = (  # of DMControl
    "acrobot|ball_in_cup|cartpole|cheetah|dog|finger|fish|hopper|humanoid|lqr|manipulator|pendulum"
    "|point_mass|quadruped|reacher|stacker|swimmer|walker"
)


def spelling(text: str) -> str:
    noise = r"^(ale|atari|dmc|dm_control)[\W_]|noframeskip|deterministic|-v\d$|[\W_]"
    return re.sub("^cup", "ballincup", re.sub(noise, "", text.lower()))


TASKS = PUBLISHED["tables"]["spr-4"]["games"]
ATARI = {rom.title().replace("_", "") for rom in get_all_rom_ids()} | RANDOM_AND_HUMAN.keys()
NAMES = {spelling(name): name for name in [*sorted(ATARI), *RANDOM_AND_HUMAN, *TASKS]}
NAMES["montezumasrevenge"] = "MontezumaRevenge"


def game_of(text: str) -> str:
    """A game's or a task's usual name, or else the text."""
    text = unicodedata.normalize("NFKC", text).strip()
    if spelling(text) in NAMES:
        return NAMES[spelling(text)]
    parts = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z\d]+", re.sub(r"-v\d$", "", text))
    words = re.sub(r"(?<!in_)(?<![a-z])cup_", "ball_in_cup_", "_".join(parts).lower())
    task = re.fullmatch(rf"(?:dm(?:c|_control)_\w*?)?({DOMAINS})_(\w+)", words)
    return f"{task[1]}-{task[2]}" if task else text.removesuffix("NoFrameskip-v4")


def is_task(name: str) -> bool:
    return bool(re.match(f"({DOMAINS})-", name))
