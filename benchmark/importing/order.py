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

EPISODE_WORDS = "ep|episode|demo|traj|trajectory|rollout|game|run|take|seed|env|cam|camera|view"
DATE = r"(?:19|20)\d\d\D?[01]\d\D?[0-3]\d"
CLOCK = rf"{DATE}\D{{0,4}}[0-2]\d\D?\d\d\D?\d\d|[0-2]\d[-.:][0-5]\d[-.:][0-5]\d"
NUMBER = re.compile(  # its whole part, and then its fraction if it has one
    rf"({CLOCK})(?:[\W_]?(?:frame_?)?(\d+))?(?!\d|.*[AP]M)"  # 2024-01-31_12-00-59.250
    r"|(\d{10}(?=_\d)|\d+(?=_\d{9}(?!\d)))_(\d+)"  # SECONDS_NANOSECONDS
    r"|((?:(?<![^\W_])-)?\d+)(?:\.(\d+))?"  # 7.05; t_-6 is negative, and t-6 is not
)
Digits = tuple[str, str]  # a number's whole part and fraction


def refuse(files: list[Path], why: str) -> NoReturn:
    sys.exit(
        f"error: {files[0]} and {files[1].name} {why}. Name the images as in ep1_step2.png, with"
        " one for each step, or give each episode a folder"
    )


def parse(file: Path) -> tuple[list[str], list[Digits]]:
    """The text before each number, and the numbers. ep1_t2.5 gives ep, _t and (1, ), (2, 5)."""
    numbers = []
    for found in NUMBER.finditer(file.stem):
        whole, fraction, *_ = [*filter(None, found.groups()), ""]
        numbers.append((re.sub(r"(?<=.)\D", "", whole), fraction))
    return NUMBER.split(file.stem)[:: NUMBER.groups + 1][:-1], numbers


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


def in_order(files: list[Path], words: list[str], columns: list[list[Digits]]) -> list[Path]:
    """One episode, by its first number that varies. No other number may tell another story."""
    varying = [(word, x) for word, x in zip(words, columns, strict=True) if len(set(x)) > 1]
    order: list[Path] = []
    for word, column in varying or [("", [("0", "")] * len(files))]:
        for times in readings(column):
            ranked = sorted(zip(times, files, strict=True))
            ties = [[a, b] for (x, a), (y, b) in itertools.pairwise(ranked) if x == y]
            if ties and not (order and re.search(r"[^\W_]", word)):  # but 7_score0 may repeat
                refuse(ties[0], "share a number, so the names do not settle the order and episodes")
            order = order or [file for _, file in ranked]
            for file, (_, other) in zip(order, ranked, strict=True):
                if file != other and not ties:
                    refuse([file, other], "could come in either order")
    return order


def episodes_of(files: list[Path]) -> dict[str, list[Path]]:
    """Each episode's images in order, under a name such as ep3."""
    parsed = {file: parse(file) for file in files}
    words, numbers = parsed[files[0]]
    is_episode = [
        bool(re.search(rf"(?i)(?<![a-z])({EPISODE_WORDS})[\W_]?$", word)) and len(whole) < 10
        for word, (whole, _) in zip(words, numbers, strict=True)
    ]
    if is_episode == [True]:  # in run_0001.png, the only number is the time
        is_episode = [False]
    episodes: dict[str, list[Path]] = {}
    for file, (own_words, own) in parsed.items():
        if own_words != words:  # a word after the last number, such as the action, may change
            refuse([files[0], file], "are named in different ways")
        marks = [word + ".".join(x).rstrip(".") for word, x in zip(words, own, strict=True)]
        episodes.setdefault("".join(itertools.compress(marks, is_episode)), []).append(file)

    for name, images in episodes.items():
        columns = [[parsed[file][1][i] for file in images] for i in range(len(words))]
        for column in columns:  # a clock with no date begins again at midnight
            hours = {whole[:2]: file for (whole, _), file in zip(column, images, strict=True)}
            if {"23", "00"} <= hours.keys() and re.search(r"(?<!\d)23[-.:]", hours["23"].stem):
                refuse([hours["23"], hours["00"]], "could come in either order")
        episodes[name] = in_order(images, words, columns) if len(images) > 1 else images
    return episodes
