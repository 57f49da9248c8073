"""Reads other people's final scores, in JSON or CSV, into Methods."""

import gzip
import json
import re
from collections import Counter
from pathlib import Path
from statistics import mean
from typing import Any

from reporting.csv_files import WANTED, Scores, read_csv
from reporting.games import ATARI, NAMES, RANDOM_AND_HUMAN, WHOLE_RUN, game_of, is_task
from reporting.methods import Method, numbers

SUFFIXES = (".json", ".csv", ".tsv")
# A name with one of these words is a summary or a budget, and not a game of the user's own.
NOT_A_GAME = (
    r"(mean|median|average|avg|iqm|gap|total|sum|overall|aggregate|all|hns|normali[sz]ed|superhuman"
    r"|std|sd|sem|min|max|score|seed|epoch|frame|(time)?step|\d+[km])s?"
)


def read_file(path: Path) -> dict[str, Scores]:
    """The scores of each method that the file names; one that it does not name is under ""."""
    if path.suffix.lower() in (".csv", ".tsv"):
        return read_csv(path)
    if re.search(r"(?i)\.(xlsx?|ods|[ct]sv\.gz|np[yz]|pkl|pickle)$", path.name):
        raise ValueError(f"it is not plain CSV or JSON. {WANTED}")
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    try:
        contents = json.loads(data, object_pairs_hook=once_each)
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"it is not JSON ({error}), nor named .csv. {WANTED}") from None
    if isinstance(contents, dict):
        return {"": Scores(contents)}
    if not (isinstance(contents, list) and contents and isinstance(contents[0], dict)):
        raise ValueError(f"it holds {contents!r:.40}. {WANTED}")
    raise ValueError(f"it is a list of records with the keys {', '.join(contents[0])}. {WANTED}")


def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"it names {key} twice; name it once")
    return found


def is_no_game(text: str) -> bool:
    words = re.findall(r"[^\W_]+", text.lower())
    is_summary = any(re.fullmatch(NOT_A_GAME, word) for word in words)
    return game_of(text) not in NAMES.values() and (is_summary or not words)


def read_scores(path: Path, contents: dict[str, Any]) -> Method:
    """A {game: [score per run]} file."""
    if wrong := [text for text in contents if is_no_game(text)]:
        problem = f"no game or task is called {', '.join(map(repr, wrong[:20]))}"
        raise ValueError(f"{problem}; correct the name, or remove its scores. {WANTED}")
    scores: dict[str, list[float]] = {}
    for text, values in contents.items():
        game = game_of(text)
        if game in scores:
            raise ValueError(f"it names {game} twice, the second time as {text!r}; name it once")
        try:
            scores[game] = [] if values == [] else numbers(values)
        except ValueError as error:
            raise ValueError(f"for {text!r}, {error}. {WANTED}") from None

    tasks = [name for name in scores if is_task(name)]
    games = sorted(ATARI & scores.keys())
    if tasks and games:
        raise ValueError(f"{tasks[0]} is a DMControl task and {games[0]} is not; split the file")
    if not scores:
        raise ValueError(f"it names no game or task. {WANTED}")
    played = {game: runs for game, runs in scores.items() if runs}
    unplayed = [game for game in scores if game not in played]
    name = path.name.removesuffix(".gz").rsplit(".", 1)[0]
    return Method(name, "dmc" if tasks else "atari", played, unplayed=unplayed)


def set_budget(method: Method, budget: int | None, in_frames: bool) -> None:
    """An Atari step is four frames, and DMControl's papers call a control step a frame."""
    method.steps_known = budget is not None
    if budget is not None:
        steps = budget // 4 if in_frames and method.kind == "atari" else budget
        method.steps = WHOLE_RUN if 0.9 <= steps / WHOLE_RUN <= 1.1 else steps


def looks_normalised(method: Method) -> bool:
    """All scores are tiny, or most games' are far below those of random play."""
    largest = max(abs(x) for scores in method.scores.values() for x in scores)
    random = {game: RANDOM_AND_HUMAN.get(game, [0])[0] for game in method.scores}
    far_below = [mean(method.scores[game]) < x / 2 for game, x in random.items() if x > 10]
    tiny = 5 if len(method.scores) > 2 else 1.5
    return 0 < largest <= tiny or sum(far_below) > len(far_below) / 2
