"""Reads JSON and CSV files of final scores as {game: [score per run]}, for report_inputs.py."""

import gzip
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import clevercsv

SUFFIXES = (".json", ".csv", ".tsv")
WANTED = (
    "The report wants each run's final raw score, as JSON {game: [score per run]} or as CSV with"
    " the columns game, seed and score"
)

# What a column may be called, in lower case and without spaces or signs.
COLUMNS = {
    "game": r"(game|env|environment|task)(s|name|id)?",
    "score": r"(game|final|eval|mean|average|avg|raw|episode|episodic)*"
    r"(score|return|reward)s?(average|mean)?",
    "seed": r"(seed|run|trial)(id)?",
    "method": r"(method|agent|algorithm|algo|model|variant|exp)(name)?",
    "step": r"(env|global|total|time)?(step|frame|iteration|epoch|episode)s?|xs",
    "one run": r"(seed|run|trial)?\d+",
}


def read_file(path: Path, game_of: Callable[[str], str]) -> dict[str, dict[str, Any]]:
    """The contents for each method that the file names; one it does not name is under ""."""
    if path.suffix.lower() in (".csv", ".tsv"):
        return read_csv(path, game_of)
    if re.search(r"(?i)\.(xlsx?|ods|[ct]sv\.gz|np[yz]|pkl|pickle)$", path.name):
        raise ValueError(f"it is not plain CSV or JSON. {WANTED}")
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    try:
        contents = json.loads(data, object_pairs_hook=once_each)
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"it is not JSON ({error}), nor named .csv. {WANTED}") from None
    if isinstance(contents, dict):
        return {"": contents}
    if not (isinstance(contents, list) and contents and isinstance(contents[0], dict)):
        raise ValueError(f"it holds {contents!r:.40}. {WANTED}")
    if steps := named("step", list(contents[0])):
        raise ValueError(curves(list(contents[0])[steps[0]]))
    raise ValueError(f"it is a list of records with the keys {', '.join(contents[0])}. {WANTED}")


def curves(column: str) -> str:
    return f"it holds learning curves, with scores by {column!r}; keep each run's last. {WANTED}"


def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"it names {key} twice; name it once")
    return found


def named(role: str, header: list[str]) -> list[int]:
    """The places of the columns with a role."""
    plain = [re.sub(r"[\W_]", "", name.lower()) for name in header]
    return [i for i, name in enumerate(plain) if re.fullmatch(COLUMNS[role], name)]


def read_csv(path: Path, game_of: Callable[[str], str]) -> dict[str, dict[str, list[float]]]:
    """A row for each run, or a row for each game with a column for each run."""
    try:
        table = clevercsv.read_table(str(path))
    except clevercsv.Error:
        raise ValueError(f"it is not a table. {WANTED}") from None
    rows = [[cell.strip() for cell in row] for row in table if "".join(row).strip()]
    headers = [
        i
        for i, row in enumerate(rows[:20])
        if sum(map(bool, row)) > 1 and (named("game", row) or named("step", row))
    ]
    if not headers:
        raise ValueError(f"no row names a game column; it begins {rows[:1]!r:.80}. {WANTED}")
    header = rows[headers[0]]
    rows = [row for row in rows[headers[0] + 1 :] if row != header]
    for row in rows:
        if any(row[len(header) :]):
            raise ValueError(f"the row {row} has more cells than the header")
        row += [""] * (len(header) - len(row))

    game, seed, method, step = (named(x, header) for x in ("game", "seed", "method", "step"))
    for row, i in itertools.product(rows, game):
        row[i] = game_of(row[i])
    runs = [tuple(row[i] for i in method + game + seed) for row in rows]
    repeated = [run for run, count in Counter(runs).items() if count > 1]
    if repeated and step and len({row[step[0]] for row in rows}) > 1:
        raise ValueError(curves(header[step[0]]))
    scores = named("score", header) or named("one run", header)
    is_long = bool(named("score", header))
    if len(game) != 1 or not scores or (is_long and len(scores) > 1):
        raise ValueError(f"its columns are {', '.join(filter(None, header))}. {WANTED}")
    if repeated and (seed or not is_long):
        raise ValueError(f"it names {' '.join(repeated[0])} twice; name it once")

    cells = [(row, row[i]) for row in rows for i in scores if row[i] or is_long]
    found: dict[str, dict[str, list[float]]] = {}
    for (row, _), score in zip(cells, as_numbers(cells), strict=True):
        if not row[game[0]]:
            raise ValueError(f"the row {row} names no game")
        name = " ".join(row[i] for i in method)
        found.setdefault(name, {}).setdefault(row[game[0]], []).append(score)
    if not found:
        raise ValueError("it has a header and no scores")
    return found


def as_numbers(cells: list[tuple[list[str], str]]) -> list[float]:
    """All with a decimal point or all with a decimal comma, and perhaps marks at the thousands."""
    texts = [re.sub(r"[\s']", "", text).replace("\N{MINUS SIGN}", "-") for _, text in cells]
    readings: list[list[float]] = []
    misfits = []
    for point, mark in ".,", ",.":
        whole = rf"[1-9]\d{{0,2}}(\{mark}\d{{3}})+|\d+"
        number = rf"[-+]?(({whole})(\{point}\d*)?|\{point}\d+)([eE][-+]?\d+)?"
        if misfit := [i for i, text in enumerate(texts) if not re.fullmatch(number, text)]:
            misfits.append(misfit)
        else:
            readings.append([float(text.replace(mark, "").replace(point, ".")) for text in texts])
    if not readings:
        row, text = cells[min(misfits, key=len)[0]]
        raise ValueError(f"in the row {row}, {text!r} is not a number like the others")
    if readings[0] != readings[-1] and not all("." in text for text in texts):
        text = next(text for text in texts if re.search("[.,]", text))
        raise ValueError(f"{text} could be decimals or thousands; save it as 1234.00")
    return readings[0]
