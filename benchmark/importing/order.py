"""Sorts a folder's images into episodes and into time by their names, or refuses them.

A name is words and numbers. A number after one of EPISODE_WORDS is an episode, and one other number
must be the time. A date with a clock, or seconds with their fraction, counts as one number.
"""

import itertools
import re
import sys
from decimal import Decimal
from pathlib import Path
from typing import NoReturn

EPISODE_WORDS = (
    "eps?|episode|demo|traj(ectory)?|rollout|trial|game|run|take|seed|env|cam(era)?|view"
)
LABELS = (  # parts of a name that say nothing about order: an Atari action, a score, ...
    r"[\W_](?:NOOP|FIRE|UP|DOWN|LEFT|RIGHT)+$|(?<=\d)[\W_](?:action|reward|score|lives)[_=]?-?[\d.]+"
)
DATE = r"(?:19|20)\d\d\D?[01]\d\D?[0-3]\d"
YEAR = r"(?P<year>(?:19|20)\d\d)"
MONTH = r"(?P<month>0[1-9]|1[0-2])"
DAY = r"(?P<day>0[1-9]|[12]\d|3[01])"
CLOCK = rf"{DATE}\D{{0,4}}[0-2]\d\D?\d\d\D?\d\d|[0-2]\d[-.:h][0-5]\d[-.:m][0-5]\d"
CLOCK += r"|\d{4}-[01]\d-[0-3]\d(?:\D[0-2]\d[-.:h][0-5]\d)?$"  # a day, or a minute
NUMBER = re.compile(  # its whole part, and then its fraction if it has one
    rf"(?i)({CLOCK})(?:\D(?:frame_?|step_?)?(\d+))?(?!\d|.*(?<![a-z])[ap]m\b)"  # 12-00-59.250
    r"|(1\d{9}(?=[_-]\d)|(?<![a-z\d])\d+(?=[_-]\d{9}(?!\d)))[_-](\d+)"  # SECONDS_NANOSECONDS
    r"|((?:(?<![^_=])-)?\d+)(?:\.(\d+))?"  # 7.05; t_-6 is negative, and t-6 is not
)
Digits = tuple[str, str]  # a number's whole part and fraction


def refuse(files: list[Path], why: str) -> NoReturn:
    sys.exit(
        f"error: {files[0]} and {files[1].name} {why}. Name the images as in ep1_step2.png, with"
        " one for each step, or give each episode a folder"
    )


def parse(file: Path) -> tuple[list[str], list[Digits]]:
    """The words, and the numbers between them: ep1_t2.5 has ep, _t and (1, ), (2, 5)."""
    stem = re.sub(LABELS, "", file.stem)
    numbers = []
    for found in NUMBER.finditer(stem):
        whole, fraction, *_ = [*filter(None, found.groups()), ""]
        numbers.append((re.sub(r"(?<=.)\D", "", whole), fraction))
    return NUMBER.split(stem)[:: NUMBER.groups + 1], numbers


def readings(numbers: list[Digits]) -> list[list]:
    """Each sensible reading of a number in every name. 7.20 may be 7.2 seconds, or 7 and then 20.

    Where the fractions differ in length, one like 05 is no count, and one like 20 is no decimal.
    """
    decimals = [Decimal(f"{whole}.{fraction}0") for whole, fraction in numbers]
    counts = [(int(whole), int(fraction or 0)) for whole, fraction in numbers]
    fractions = {fraction for _, fraction in numbers} - {"", "0"}
    if len(set(map(len, fractions))) < 2 or any(x.startswith("0") for x in fractions):
        return [decimals]
    wholes = {whole for whole, _ in numbers}
    may_be_episodes = len(wholes) > 1 and max(map(len, wholes)) < 6  # 1.10 and 2.1, unlike clocks
    if any(x.endswith("0") for x in fractions) and not may_be_episodes:
        return [counts]
    return [decimals, counts]


def may_wrap(values: set[int], first: int, end: int) -> bool:
    """True if the values lie closer together on a dial that returns to `first` in place of `end`.

    With first = 0 and end = 1000, the values 0, 1, 998 and 999 may have come as 998, 999, 0, 1.
    """
    ranked = sorted(values)
    largest_gap = max((b - a for a, b in itertools.pairwise(ranked)), default=0)
    gap_at_wrap = (end - ranked[-1]) + (ranked[0] - first)
    return first <= ranked[0] and ranked[-1] < end and gap_at_wrap < largest_gap


def may_be_twelve_hours(wholes: list[str]) -> bool:
    """True if, on some day, 01-00-00 may follow 12-59-59 on a clock that leaves out AM and PM."""
    days: dict[str, set[int]] = {}
    for whole in wholes:
        if found := re.fullmatch(rf"({DATE})(\d{{4}}|\d{{6}})|()(\d{{6}})", whole):
            day, clock = (part for part in found.groups() if part is not None)
            days.setdefault(day, set()).add(int(clock.ljust(6, "0")))
    return any(may_wrap(clocks, first=1_00_00, end=13_00_00) for clocks in days.values())


def may_put_the_year_last(wholes: list[str]) -> bool:
    """True if the numbers may start with dates, as 31012024 does, that give another order."""
    for pattern in rf"{DAY}{MONTH}{YEAR}", rf"{MONTH}{DAY}{YEAR}":
        found = [re.match(pattern, whole) for whole in sorted(wholes)]
        dates = [date.group("year", "month", "day") for date in found if date]
        if len(dates) == len(wholes) and dates != sorted(dates):
            return True
    return False


def may_run_otherwise(numbers: list[Digits]) -> bool:
    """True if the numbers' order of size may not be their order in time."""
    wholes = [whole for whole, _ in numbers]
    end = {3: 10**3, 4: 10**4, 5: 10**5, 6: 24_00_00}.get(min(map(len, wholes)), 0)
    return (
        may_wrap(set(map(int, wholes)), first=0, end=end)  # a counter, or a clock at midnight
        or may_be_twelve_hours(wholes)
        or may_put_the_year_last(wholes)
        or all(whole.startswith("-") for whole in wholes)  # each minus sign could be a hyphen
    )


def may_be_two_counters(numbers: list[Digits]) -> bool:
    """0.000, 0.001, 1.000, 1.001 may be two episodes, because no fraction gets near 1."""
    wholes = {whole for whole, _ in numbers}
    stays_low = all(fraction < "5" for _, fraction in numbers)  # as text: by its first digit
    return 1 < len(wholes) < len(set(numbers)) and max(map(len, wholes)) < 6 and stays_low


def in_order(files: list[Path], columns: list[list[Digits]]) -> list[Path]:
    """One episode. Every number that varies must give the same order, and be each image's own.

    The exception is a clock beside a finer counter, since several images may fall in one second.
    """
    varying = [column for column in columns if len(set(column)) > 1] or [[("0", "")] * len(files)]
    order: list[Path] = []
    for column in sorted(varying, key=lambda column: len(set(column)), reverse=True):
        may_tie = bool(order) and len(column[0][0]) >= 10
        for times in readings(column):
            time_of = dict(zip(files, times, strict=True))
            ranked = sorted(order or files, key=time_of.__getitem__)
            for file, following in itertools.pairwise(ranked):
                if time_of[file] == time_of[following] and not may_tie:
                    refuse([file, following], "share a number, which leaves the order unclear")
            if may_run_otherwise(column):
                refuse([ranked[0], ranked[-1]], "could come in either order")
            if may_be_two_counters(column):
                refuse([ranked[0], ranked[-1]], "could be of one episode or of two")
            order = order or ranked
            for file, other in zip(order, ranked, strict=True):
                if file != other:
                    refuse([file, other], "could come in either order")
    return order


def gap_between(files: list[Path]) -> str:
    """Unless a number in the names counts up evenly, two neighbours, as in "2.png and 4.png"."""
    uneven = ""
    for column in zip(*(parse(file)[1] for file in files), strict=True):
        times = [Decimal(f"{whole}.{fraction}0") for whole, fraction in column]
        gaps = [b - a for a, b in itertools.pairwise(times)]
        if len(set(gaps)) == 1 and gaps[0] > 0:
            return ""
        if any(gaps):
            before = gaps.index(max(gaps))
            uneven = f"{files[before].name} and {files[before + 1].name}"
    return uneven


def episodes_of(files: list[Path]) -> dict[str, list[Path]]:
    """Each episode's images in order, under a name such as ep3."""
    parsed = {file: parse(file) for file in files}
    words, first_numbers = parsed[files[0]]
    for file, (own_words, _) in parsed.items():
        if own_words != words:
            refuse([files[0], file], "are named in different ways")

    marked = [  # the places of the episodes' numbers. A long one, as in cam_120058, is a time
        i
        for i, (whole, _) in enumerate(first_numbers)
        if re.search(rf"(?i)(?<![a-z])({EPISODE_WORDS})[\W_]?$", words[i]) and int(whole) < 10_000
    ]
    # If each image would be an episode, as with ep0_cam_7, the last of those numbers is the time.
    if len({tuple(numbers[i] for i in marked) for _, numbers in parsed.values()}) == len(files):
        marked = marked[:-1]

    episodes: dict[str, list[Path]] = {}
    for file, (_, numbers) in parsed.items():
        if any(numbers[i][1] and numbers[i][0] != first_numbers[i][0] for i in marked):
            refuse([files[0], file], "could be of one episode or of two")  # as in ep1.0000
        name = "".join(words[i] + numbers[i][0] for i in marked)
        episodes.setdefault(name, []).append(file)

    for name, images in episodes.items():
        columns = [[parsed[file][1][i] for file in images] for i in range(len(first_numbers))]
        episodes[name] = in_order(images, columns)
    return episodes
