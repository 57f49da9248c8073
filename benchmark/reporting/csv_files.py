"""Reads a CSV file of final scores, as people really save them, and refuses what is unclear."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import clevercsv

from reporting.games import spelling

WANTED = (
    "The report wants each run's final raw score, as JSON {game: [score per run]} or as CSV with"
    " the columns game, seed and score"
)
SUMMARY = (  # a row's name that is no game or seed
    r"(?i)(?<![a-z])(mean|median|iqm|average|avg|total|overall|all|sum|std|sd|sem|min|max|best|gap"
    r"|(super)?human|hns)(?![a-z])"
)

# What a column may be called, in lower case and without spaces or signs.
SCORE = r"(game|final|eval|mean|average|avg|raw|episode|episodic)*(score|return|reward)s?"
COLUMNS = {
    "game": r"(game|env|environment|task)(s|name|id)?",
    "score": rf"{SCORE}(average|mean)?",
    "seed": r"(seed|run|trial)(id)?",
    "method": r"(method|agent|algorithm|algo|model|variant|exp)(name)?",
    "budget": r"(env|environment|agent|total|global|train|training|num|time|final)*"
    r"(step|frame|interaction|budget)s?[km]?",
    "clock": r".*(iteration|epoch|checkpoint).*|episodes?|xs",  # a budget in no known unit
    "one run": rf"(seed|run|trial)\d+({SCORE})?",
    # Derived from the scores, or a measure of cost: neither can tell one kind of run from another.
    "aside": r".*(normali[sz]ed|hns|std|stdev|sem|error|hours?|minutes?|seconds?|time|duration)"
    r"|(episode)?(length|len)|fps|sps|random|human|notes?|comments?|(unnamed\d+)?|index",
}
THOUSANDS = {"": 1, "k": 1_000, "m": 1_000_000}


class Scores(NamedTuple):
    """One method's."""

    contents: dict[str, Any]  # {game: [score per run]}, or a run's results.json
    budget: int | None = None  # where the file gives one
    in_frames: bool = False  # and not in steps


def curves(column: str) -> str:
    keep = "keep each run's score at one budget (the papers': 100,000 steps, 400,000 Atari frames)"
    return f"it holds learning curves, with scores by {column!r}; {keep}. {WANTED}"


def named(header: list[str], *roles: str) -> list[int]:
    """The places of the columns with one of these roles. A run's may have a remark in brackets."""
    plain = [re.sub(r"(?<=\d) *\([a-z]+\)$|[\W_]", "", name.lower()) for name in header]
    pattern = "|".join(f"(?:{COLUMNS[role]})" for role in roles)
    return [i for i, name in enumerate(plain) if re.fullmatch(pattern, name)]


def header_and_rows(path: Path) -> tuple[list[str], list[list[str]]]:
    """The header, which is the first row that names a game column, and the rows below it."""
    try:
        table = clevercsv.read_table(str(path))
    except clevercsv.Error:
        raise ValueError(f"it is not a table. {WANTED}") from None
    rows = [[cell.strip() for cell in row] for row in table if "".join(row).strip()]
    wide = [row for row in rows[:20] if sum(map(bool, row)) > 1]
    if ["r", "l", "t"] in (row[:3] for row in wide):
        raise ValueError(f"it is Stable-Baselines3's log of training episodes. {WANTED}")
    header = next((row for row in wide if named(row, "game")), None)
    if header is None:
        for i in named(wide[0], "budget", "clock") if wide else []:
            if len({tuple(row[i : i + 1]) for row in wide[1:]}) > 1:
                raise ValueError(curves(wide[0][i]))
        raise ValueError(f"no column names the game or task; it begins {rows[:1]!r:.80}. {WANTED}")

    for row in rows[: rows.index(header)]:  # a title is passed over, but not a row of headings
        if len(row) == len(header) and sum(map(bool, row[1:])) > 1:
            raise ValueError(f"it has a second header row, {row}; give a method column. {WANTED}")
    rows = [row for row in rows[rows.index(header) :] if row != header]
    if not rows:
        raise ValueError("it has a header and no scores")
    for row in rows:
        if any(row[len(header) :]):
            raise ValueError(f"the row {row} has more cells than the header")
        row += [""] * (len(header) - len(row))
    return header, rows


def score_columns(header: list[str]) -> tuple[list[int], bool]:
    """Their places, and whether there is one for each run."""
    runs = named(header, "one run")
    scores = named(header, "score")
    numbered = [i for i, name in enumerate(header) if name.isdigit()]
    if numbered and not runs and not scores:
        numbers = [int(header[i]) for i in numbered]
        if numbers != list(range(numbers[0], numbers[0] + len(numbers))) or numbers[0] > 999:
            columns = ", ".join(header[i] for i in numbered[:3])
            raise ValueError(f"{curves(columns)}. If those are seeds, call each 'seed N'")
        runs = numbered
    if len({header[i] for i in runs}) < len(runs):
        raise ValueError(f"its columns {', '.join(header)} name a run twice. {WANTED}")
    if len(named(header, "game")) > 1 or not (runs or len(scores) == 1):
        raise ValueError(f"its columns are {', '.join(filter(None, header))}. {WANTED}")
    return runs or scores, bool(runs)


def check_columns(header: list[str], rows: list[list[str]], scores: list[int], wide: bool) -> None:
    """In one method's rows, every other column must be unable to tell kinds of run apart."""
    (game,) = named(header, "game")
    known = scores + named(header, "game", "seed", "method", "budget", "clock", "aside")
    for i, name in enumerate(header):
        values = {row[i] for row in rows}
        is_number = all(re.fullmatch(r"[-+\d.,eE ]*", value) for value in values)
        if wide:  # where any other column of numbers may be a run
            accounted = re.search(SUMMARY, name) or (len(values) == 1 and not is_number)
        else:
            per_game = len({(row[game], row[i]) for row in rows}) == len({x[game] for x in rows})
            accounted = len(values) == 1 or (is_number and per_game)
        if i not in known and not accounted:
            raise ValueError(
                f"its column {name!r} holds {', '.join(sorted(values)[:3])}, and the report cannot"
                f" tell what that means; call it seed or method if it is one, or else keep the rows"
                f" that belong together and remove it. {WANTED}"
            )


def check_runs(header: list[str], rows: list[list[str]], wide: bool) -> None:
    """One method's rows must be separate runs."""
    game, seed, method = (named(header, role) for role in ("game", "seed", "method"))
    runs: dict[tuple[str, ...], list[list[str]]] = {}
    for row in rows:
        if blank := [header[i] for i in game + method if not row[i]]:
            raise ValueError(f"the row {row} names no {blank[0]}")
        if any(re.search(SUMMARY, row[i]) for i in seed):
            raise ValueError(f"the row {row} is a summary and not a run; leave it out")
        runs.setdefault(tuple(row[i] for i in method + game + seed), []).append(row)
    for i in named(header, "budget", "clock"):
        if any(len({row[i] for row in same}) > 1 for same in runs.values()):
            raise ValueError(curves(header[i]))
    for run, same in runs.items():
        if len(same) > 1 and (seed or wide):
            raise ValueError(f"it names {' '.join(run)} twice; name it once")


def count(text: str, column: str) -> int:
    """100000, from that, 100,000, 100000.0, 1e5, 100k, 0.1M, or 100 under 'Steps (k)'."""
    plain = re.sub(r"[\s_']|[.,](?=\d{3}([.,]|$))|steps|frames", "", text.lower())
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d+)?)([km]?)", plain.replace(",", "."))):
        raise ValueError(f"under {column!r}, {text!r} is not a number of steps")
    unit = re.search(r"\b([km]?)\W*$", column.lower().replace("_", " "))
    return round(float(found[1]) * THOUSANDS[found[2] or (unit[1] if unit else "")])


def budget_of(header: list[str], rows: list[list[str]]) -> tuple[int | None, bool]:
    """That of one method's rows, which must agree to a tenth, and whether it counts frames."""
    found: tuple[int | None, bool] = None, False
    for i in named(header, "budget", "clock"):
        ends = [count(row[i], header[i]) for row in rows if row[i]]
        if ends and min(ends) < 0.9 * max(ends):
            span = f"{header[i]} {min(ends):,} to {max(ends):,}"
            raise ValueError(f"its runs end at {span}; keep one budget")
        if ends and i in named(header, "budget"):
            found = max(ends), "frame" in header[i].lower()
    return found


def read_csv(path: Path) -> dict[str, Scores]:
    """A row for each run, or a row for each game with a column for each run."""
    header, rows = header_and_rows(path)
    scores, wide = score_columns(header)
    (game,) = named(header, "game")
    first_spelt: dict[str, str] = {}
    method = named(header, "method")
    methods: dict[str, list[list[str]]] = {}
    for row in rows:
        row[game] = first_spelt.setdefault(spelling(row[game]), row[game])
        methods.setdefault(" ".join(row[i] for i in method), []).append(row)

    found = {}
    for name, own in methods.items():
        check_runs(header, own, wide)
        check_columns(header, own, scores, wide)
        found[name] = Scores({}, *budget_of(header, own))
    cells = [(x, row, row[i]) for x in methods for row in methods[x] for i in scores]
    cells = [cell for cell in cells if cell[2] or not wide]
    for (name, row, _), score in zip(cells, as_numbers([x[1:] for x in cells]), strict=True):
        found[name].contents.setdefault(row[game], []).append(score)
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
