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
SUMMARY = (  # a row's name that is no game or seed
    r"(?i)(?<![a-z])(mean|median|iqm|average|avg|total|overall|all|sum|std|sd|sem|min|max|best|gap"
    r"|(super)?human|hns)(?![a-z])"
)

# What a column may be called, in lower case and without spaces or signs.
COLUMNS = {
    "game": r"(game|env|environment|task)(s|name|id)?",
    "score": r"(game|final|eval|mean|average|avg|raw|episode|episodic)*"
    r"(score|return|reward)s?(average|mean)?",
    "seed": r"(seed|run|trial)(id)?",
    "method": r"(method|agent|algorithm|algo|model|variant|exp)(name)?",
    "step": r".*(step|frame|iteration|epoch|checkpoint).*|episodes?|xs",
    "one run": r"(seed|run|trial)\d.*|\d+",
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


def header_and_rows(path: Path) -> tuple[list[str], list[list[str]]]:
    """The header, which is the first row that names a game or step column, and the rows below."""
    try:
        table = clevercsv.read_table(str(path))
    except clevercsv.Error:
        raise ValueError(f"it is not a table. {WANTED}") from None
    rows = [[cell.strip() for cell in row] for row in table if "".join(row).strip()]
    wide = [row for row in rows[:20] if sum(map(bool, row)) > 1]
    headers = [row for row in wide if named("game", row)] + [x for x in wide if named("step", x)]
    if not headers:
        raise ValueError(f"no row names a game column; it begins {rows[:1]!r:.80}. {WANTED}")
    header = headers[0]
    rows = [row for row in rows[rows.index(header) :] if row != header]
    if not rows:
        raise ValueError("it has a header and no scores")
    for row in rows:
        if any(row[len(header) :]):
            raise ValueError(f"the row {row} has more cells than the header")
        row += [""] * (len(header) - len(row))
    return header, rows


def check_runs(header: list[str], rows: list[list[str]], scores: list[int], wide: bool) -> None:
    """Refuses rows that are not separate runs of one method, at one budget."""
    game, seed, method, step = (named(x, header) for x in ("game", "seed", "method", "step"))
    runs: dict[tuple[str, ...], list[list[str]]] = {}
    for row in rows:
        if blank := [header[i] for i in game + method if not row[i]]:
            raise ValueError(f"the row {row} names no {blank[0]}")
        if any(re.search(SUMMARY, row[i]) for i in seed):
            raise ValueError(f"the row {row} is a summary and not a run; leave it out")
        runs.setdefault(tuple(row[i] for i in method + game + seed), []).append(row)

    for run, same in runs.items():
        others = [i for i, name in enumerate(header) if name and i not in scores]
        varying = [i for i in others if len({row[i] for row in same}) > 1]
        if steps := [i for i in varying if i in step]:
            raise ValueError(curves(header[steps[0]]))
        if len(same) > 1 and (seed or wide):
            raise ValueError(f"it names {' '.join(run)} twice; name it once")
        if varying:
            raise ValueError(
                f"the rows of {' '.join(run)} differ in {header[varying[0]]!r}; call that column"
                " seed if they are runs, or method if they are methods"
            )
    for i, name in itertools.product(step, {tuple(row[j] for j in method) for row in rows}):
        own = [row[i] for row in rows if tuple(row[j] for j in method) == name]
        budgets = [int(text) for text in own if text.isdigit()]
        if budgets and min(budgets) < 0.9 * max(budgets):
            raise ValueError(
                f"its runs end at {header[i]} {min(budgets)} to {max(budgets)}; keep one budget"
            )


def read_csv(path: Path, game_of: Callable[[str], str]) -> dict[str, dict[str, list[float]]]:
    """A row for each run, or a row for each game with a column for each run."""
    header, rows = header_and_rows(path)
    game = named("game", header)
    if not game:
        raise ValueError(curves(header[named("step", header)[0]]))
    wide = named("one run", header)
    if wide and all(header[i].endswith("000") or header[i] == "0" for i in wide) and len(wide) > 1:
        raise ValueError(curves(", ".join(header[i] for i in wide[:3])))
    scores = wide or named("score", header)
    if len(game) > 1 or not scores or (len(scores) > 1 and not wide):
        raise ValueError(f"its columns are {', '.join(filter(None, header))}. {WANTED}")
    for row in rows:
        row[game[0]] = game_of(row[game[0]])
    check_runs(header, rows, scores, bool(wide))

    method = named("method", header)
    cells = [(row, row[i]) for row in rows for i in scores if row[i] or not wide]
    found: dict[str, dict[str, list[float]]] = {}
    for (row, _), score in zip(cells, as_numbers(cells), strict=True):
        name = " ".join(row[i] for i in method)
        found.setdefault(name, {}).setdefault(row[game[0]], []).append(score)
    return found or {"": {}}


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
