"""Reads a CSV file of final scores. Each column must have a name from COLUMNS, or it is refused."""

import itertools
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import clevercsv

WANTED = (
    "The report wants each run's final raw score, as JSON {game: [score per run]}, or as CSV with"
    " a header such as method,game,seed,steps,score or game,seed 1,seed 2"
)

# What a column may be called, in lower case, and without signs except those between two numbers.
SCORE = "(game|final|eval|mean|average|avg|raw|episode|episodic)*(score|return|reward)s?"
RUN = "(seed|run|trial)"
DERIVED = "((human)?normali[sz]ed|hns|sd|std|stdev|stddev|sem|stderr|error)"
COLUMNS = {
    "game": "(game|env|environment|task)(s|name|id)?",
    "method": "(method|agent|algorithm|algo|model|variant|exp)(name)?",
    "seed": f"{RUN}(id)?",
    "score": f"{SCORE}(average|mean)?",
    "run": rf"{RUN}\d+({SCORE})?",
    "budget": "(n|nb|num|numberof|total|env|environment|agent|global|train|training|final|time)*"
    "(step|frame|interaction|budget)s?[km]?",
    # The rest change no figure.
    "derived": rf"({RUN}\d+)?({SCORE})?{DERIVED}({SCORE})?",
    "summary": f"(mean|average|avg|median|iqm)({SCORE})?",
    "cost": rf"({RUN}\d+)?(wall|train|training)?(hours?|minutes?|seconds?|duration)"
    "|(wall|train|training|run)time|fps|sps|(episode)?length|n?evalepisodes",
    "evaluation steps": "evaltimesteps",  # alone, it could be the step of the evaluation
    "remark": "time|random|human|notes?|comments?|remarks?",
    "row number": r"(unnamed\d+|index)?",
}
# What a cell of an ignored column may hold: a number or a mark for none, and words but no budget.
NUMBER_OR_NONE = r"(?i)[-+\d.,e%\s\N{MINUS SIGN}]*|nan?|#\S+"
MENTIONS_BUDGET = r"\d[kKM]\b|\d\s*(step|frame)"
UNITS = {"k": 1_000, "m": 1_000_000}


class Scores(NamedTuple):
    """One method's."""

    contents: dict[str, Any]  # {game: [score per run]}, or a run's results.json
    budget: int | None = None  # where the file gives one
    in_frames: bool = False  # and not in steps


def curves(column: str) -> str:
    keep = "keep each run's score at one budget (the papers': 100,000 steps, 400,000 Atari frames)"
    return f"it holds learning curves, with scores by {column!r}; {keep}. {WANTED}"


def named(header: list[str], *roles: str) -> list[int]:
    """The places of the columns that have one of these roles."""
    pattern = "|".join(f"(?:{COLUMNS[role]})" for role in roles)
    plain = [re.sub(r"(?<!\d)[\W_]|[\W_](?![\W_]*\d)", "", name.lower()) for name in header]
    return [i for i, name in enumerate(plain) if re.fullmatch(pattern, name)]


def header_and_rows(path: Path, table: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows below it, all of one length. A title above them is passed over."""
    rows = [[cell.strip() for cell in row] for row in table if "".join(row).strip()]
    top = next((i for i, row in enumerate(rows) if len(row) > 1 and named(row, "game")), None)
    if top is None:
        raise ValueError(f"no column names the game or task; it begins {rows[:1]!r:.80}. {WANTED}")
    header, *body = rows[top:]
    for row in rows[:top]:
        if named(header, "run") and any(row[1:]):  # it may say which runs are which method's
            raise ValueError(f"it has a second header row, {row}; give a method column. {WANTED}")
        print(f"warning: in {path}, {row} is above the header, and is not read", file=sys.stderr)
    if not body:
        raise ValueError("it has a header and no scores")
    for row in body:
        if any(row[len(header) :]):
            raise ValueError(f"the row {row} has more cells than the header")
        row += [""] * (len(header) - len(row))
    return header, body


def counts_rows(header: list[str], place: int, values: list[str]) -> bool:
    """A filtered table skips numbers, and joined tables count again. Those two need seeds too."""
    if not all(x.isdecimal() for x in values):
        return False
    numbers = [int(x) for x in values]
    if not named(header, "seed", "run"):
        return max(numbers) <= len(numbers) == len(set(numbers))
    could_be_steps = max(numbers) > (len(numbers) if header[place].lower() == "index" else 9_999)
    could_be_groups = any(a == b != 0 for a, b in itertools.pairwise(numbers))  # 1, 1, 2, 2
    return not (could_be_steps or could_be_groups)


def check_columns(header: list[str], rows: list[list[str]]) -> list[int]:
    """Refuses any column that is not known. Returns the places of those that hold scores."""
    runs = named(header, "run")
    known = named(header, "game", "method", "budget", "cost")
    known += named(header, "evaluation steps") if named(header, "budget") else []
    known += [*runs, *named(header, "summary")] if runs else named(header, "score", "seed")
    for i, name in enumerate(header):
        values = [row[i] for row in rows]
        if i in named(header, "row number"):  # as pandas writes it, in front of the data
            fits = not any(values) or (
                i < named(header, "game")[0] and counts_rows(header, i, values)
            )
        elif i in named(header, "seed"):
            fits = i in known and all(re.fullmatch(rf"(?i){RUN}?\W?_?\d+(\.0)?", x) for x in values)
        elif i in named(header, "derived"):
            fits = all(re.fullmatch(NUMBER_OR_NONE, x) for x in values)
        elif i in named(header, "remark"):
            fits = not any(re.search(MENTIONS_BUDGET, x) for x in values)
        else:
            fits = i in known
        if not fits:
            column = repr(name) if name else f"{i + 1}, which has no name,"
            some = ", ".join(list(dict.fromkeys(values))[:4])
            raise ValueError(
                f"its column {column} holds {some}, and the report cannot tell what that means;"
                f" rename it, or keep the rows that belong together and remove it. {WANTED}"
            )

    scores = runs or named(header, "score")
    if not scores:
        raise ValueError(f"none of {', '.join(filter(None, header))} is a raw score. {WANTED}")
    for role in "game", "seed", "budget", "score":
        if len(alike := [header[i] for i in named(header, role)]) > 1:
            raise ValueError(f"both {alike[0]!r} and {alike[1]!r} name the {role}; keep one")
    if len({re.sub(r"\D", "", header[i]) for i in runs}) < len(runs):
        raise ValueError(f"its columns {', '.join(header)} name a run twice. {WANTED}")
    return scores


def check_runs(header: list[str], rows: list[list[str]]) -> None:
    """One method's rows for one game must be separate runs, and not points on a curve."""
    seed = named(header, "seed")
    names = named(header, "method", "game", "seed")
    runs = [" ".join(row[i] for i in names) for row in rows]
    for row in rows:
        if blank := [header[i] for i in names if not row[i]]:
            raise ValueError(f"the row {row} names no {blank[0]}")
    repeated = len(set(runs)) < len(runs)
    for i in named(header, "remark", "budget", "cost") if repeated else named(header, "remark"):
        if len({row[i] for row in rows if row[i] or repeated}) > 1:  # a seed may have no note
            if i in named(header, "budget"):
                raise ValueError(curves(header[i]))
            raise ValueError(
                f"its column {header[i]!r} varies within a game, so the rows may not be runs; keep"
                f" only each run's final row, and then remove the column. {WANTED}"
            )
    if repeated and (seed or named(header, "run")):
        raise ValueError(f"it names {max(runs, key=runs.count)} twice; name it once")


def count(text: str, column: str) -> int:
    """100000, from that, 100,000, 100000.0, 1e5, 100k, 0.1M, or 100 under 'Steps (k)'."""
    columns_unit = UNITS.get(column.lower().rstrip(" )]")[-1], 1)
    plain = re.sub(r"[\s_']|steps|frames", "", text.lower())
    if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", plain) and columns_unit == 1:
        plain = re.sub("[.,]", "", plain)
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d+)?)([km]?)", plain.replace(",", "."))):
        raise ValueError(f"under {column!r}, {text!r} is not a number of steps")
    return round(float(found[1]) * (UNITS[found[2]] if found[2] else columns_unit))


def budget_of(header: list[str], rows: list[list[str]]) -> tuple[int | None, bool]:
    """That of one method's rows, which must agree to a tenth, and whether it counts frames."""
    for i in named(header, "budget"):
        ends = [count(row[i], header[i]) for row in rows]
        if min(ends) < 0.9 * max(ends):
            span = f"{header[i]} {min(ends):,} to {max(ends):,}"
            raise ValueError(f"its runs end at {span}; keep one budget")
        in_frames = {"frame" in f"{header[i]} {row[i]}".lower() for row in rows}
        if len(in_frames) > 1:
            raise ValueError(f"its column {header[i]!r} has both steps and frames; keep one unit")
        return max(ends), in_frames.pop()
    return None, False


def read_csv(path: Path) -> dict[str, Scores]:
    """A row for each run, or a row for each game with a column for each run."""
    try:
        dialect: Any = clevercsv.detect_dialect(str(path))
        header, rows = header_and_rows(path, clevercsv.read_table(str(path), dialect))
    except clevercsv.Error:
        raise ValueError(f"it is not a table. {WANTED}") from None
    scores = check_columns(header, rows)
    (game,) = named(header, "game")
    method = named(header, "method")
    first_spelt: dict[str, str] = {}
    methods: dict[str, dict[str, list[list[str]]]] = {}  # the rows, by method and then by game
    for row in rows:
        row[game] = first_spelt.setdefault(row[game].lower(), row[game])
        name = " ".join(row[i] for i in method)
        methods.setdefault(name, {}).setdefault(row[game], []).append(row)

    found = {}
    for name, games in methods.items():
        for same_game in games.values():
            check_runs(header, same_game)
        own = [row for same_game in games.values() for row in same_game]
        found[name] = Scores({each: [] for each in games}, *budget_of(header, own))
    cells = [(row, row[i]) for row in rows for i in scores]
    if named(header, "run"):  # a game may have fewer runs than there are columns
        cells = [(row, text) for row, text in cells if text not in ("", "NA")]
    for (row, _), score in zip(cells, as_numbers(cells, dialect.delimiter), strict=True):
        found[" ".join(row[i] for i in method)].contents[row[game]].append(score)
    return found


def as_numbers(cells: list[tuple[list[str], str]], separator: str) -> list[float]:
    """All with a decimal point or all with a decimal comma, and perhaps marks at the thousands."""
    texts = [re.sub(r"[^\S ]|'", "", text).replace("\N{MINUS SIGN}", "-") for _, text in cells]
    readings: list[list[float]] = []
    misfits = []
    for point, mark in ".,", ",.":
        whole = rf"[1-9]\d{{0,2}}(\{mark}\d{{3}}|(\{mark}\d{{3}})+(?=\{point}))|\d+"
        number = rf"[-+]?(({whole})(\{point}\d*)?|\{point}\d+)([eE][-+]?\d+)?"
        if misfit := [i for i, text in enumerate(texts) if not re.fullmatch(number, text)]:
            misfits.append(misfit)
        else:
            readings.append([float(text.replace(mark, "").replace(point, ".")) for text in texts])
    if not readings:
        row, text = cells[min(misfits, key=len)[0]]
        raise ValueError(f"in the row {row}, {text!r} is not a number like the others")
    # Where 1.032 means 1032, the comma is the decimal mark, and so does not separate the cells.
    if readings[0] != readings[-1] and (separator != "," or "," in "".join(texts)):
        text = next(text for text in texts if re.search("[.,]", text))
        raise ValueError(f"{text} could be decimals or thousands; save it with two decimals")
    return readings[0]
