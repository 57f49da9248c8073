"""Prints report.py's tables as Markdown, CSV or LaTeX. Whatever is a str stays text."""

import csv
import math
import re
import sys
from collections.abc import Iterable
from html.entities import name2codepoint
from typing import NamedTuple


class Number(NamedTuple):
    """NaN stands for whatever is not known."""

    value: float
    low: float = math.nan
    high: float = math.nan
    std: float = math.nan
    digits: int = 3
    best: bool = False

    def part(self, name: str) -> str:
        value = getattr(self, name)
        return "" if math.isnan(value) else f"{value:z.{self.digits}f}"


Row = tuple[str, list[Number]]


def with_best(numbers: list[Number], ranked: list[bool], lowest: bool = False) -> list[Number]:
    """Marks the best of the ranked ones, and any that print the same, unless all of them tie."""
    texts = [each.part("value") if ok else "" for each, ok in zip(numbers, ranked, strict=True)]
    shown = {text for text in texts if text}
    if len(shown) < 2:
        return numbers
    best = min(shown, key=float) if lowest else max(shown, key=float)
    return [each._replace(best=text == best) for each, text in zip(numbers, texts, strict=True)]


def one_line(text: object) -> str:
    return " ".join(str(text).split())


class Markdown:
    def text(self, text: object) -> str:
        return re.sub(r"([\\|*`<\[$~&]|\b_|_\b)", r"\\\1", one_line(text))

    def number(self, number: Number) -> str:
        cell = number.part("value") or "-"
        if number.best:
            cell = f"**{cell}**"
        if number.part("std"):
            cell += f" ± {number.part('std')}"
        if number.part("low"):
            cell += f" [{number.part('low')}, {number.part('high')}]"
        return cell

    def heading(self, title: str) -> None:
        print(f"## {self.text(title)}\n")

    def lines(self, header: list[str], rows: Iterable[list[str]]) -> None:
        for row in header, ["---"] + ["---:"] * (len(header) - 1), *rows:
            print("| " + " | ".join(row) + " |")
        print()

    def table(self, label: str, caption: str, header: list[str], rows: list[Row]) -> None:
        print(f"{self.text(caption)}:\n")
        cells = ([self.text(name), *map(self.number, numbers)] for name, numbers in rows)
        self.lines([self.text(name) for name in header], cells)

    def notes(self, notes: Iterable[str]) -> None:
        if lines := [f"- {self.text(note)}" for note in dict.fromkeys(notes)]:
            print("\n".join(lines), end="\n\n")


class Csv(Markdown):
    """One table under another. Each part of a number has a column, and so has the best."""

    def text(self, text: object) -> str:
        return re.sub(r"^(?=[=+\-@])", "'", one_line(text))  # or a spreadsheet would compute it

    def lines(self, header: list[str], rows: Iterable[list[str]]) -> None:
        csv.writer(sys.stdout, lineterminator="\n").writerows([header, *rows, []])

    def heading(self, title: str) -> None:
        self.lines([self.text(title)], [])

    def table(self, label: str, caption: str, header: list[str], rows: list[Row]) -> None:
        columns = [
            (i, part)
            for i in range(len(header) - 1)
            for part in ("value", "std", "low", "high")
            if part == "value" or any(numbers[i].part(part) for _, numbers in rows)
        ]
        names = [header[i + 1] + ("" if part == "value" else f" {part}") for i, part in columns]
        lines = [[self.text(name) for name in (header[0], *names, "Best in")]]
        for name, numbers in rows:
            best = " / ".join(header[i + 1] for i, each in enumerate(numbers) if each.best)
            parts = [numbers[i].part(part) for i, part in columns]
            lines.append([self.text(name), *parts, self.text(best)])
        self.lines([self.text(caption)], lines)

    def notes(self, notes: Iterable[str]) -> None:
        if lines := [[self.text(note)] for note in dict.fromkeys(notes)]:
            self.lines(lines[0], lines[1:])


class Latex(Markdown):
    """Tables for the packages booktabs and graphicx. The notes are comments."""

    # pdflatex cannot read these characters. HTML has LaTeX's names for them.
    SYMBOLS = (
        "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau"
        " upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
        " le ge ne"
    )
    SHRINK_IF_WIDE = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
    ESCAPES = str.maketrans(
        {mark: "\\" + mark for mark in "&%$#_{}"}
        | {chr(name2codepoint[name]): rf"$\{name}$" for name in SYMBOLS.split()}
        | {"\N{MINUS SIGN}": "$-$"}
        | {mark: "{" + mark + "}" for mark in "[]*`"}  # special after \\, or in a ligature
        | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
        | {
            "<": r"\textless{}",
            ">": r"\textgreater{}",
            "|": r"\textbar{}",
            '"': r"\texttt{\char34}",
        }
    )

    def text(self, text: object) -> str:
        return re.sub("-(?=-)", "-{}", one_line(text).translate(self.ESCAPES))

    def number(self, number: Number) -> str:
        if not (cell := number.part("value")):
            return "--"
        cell = rf"$\mathbf{{{cell}}}$" if number.best else f"${cell}$"
        if number.part("std"):
            cell += rf" {{\scriptsize $\pm {number.part('std')}$}}"
        if number.part("low"):
            cell += rf" {{\scriptsize $[{number.part('low')}, {number.part('high')}]$}}"
        return cell

    def heading(self, title: str) -> None:
        print(f"% {title}\n")

    def table(self, label: str, caption: str, header: list[str], rows: list[Row]) -> None:
        print(
            r"\begin{table}", r"\centering\small", rf"\caption{{{self.text(caption)}.}}", sep="\n"
        )
        print(rf"\label{{tab:{label}}}")
        print(self.SHRINK_IF_WIDE + "{%")
        print(rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\toprule", sep="\n")
        print(" & ".join(map(self.text, header)), r"\\ \midrule")
        for name, numbers in rows:
            print(" & ".join([self.text(name), *map(self.number, numbers)]), r"\\")
        print(r"\bottomrule", r"\end{tabular}}", r"\end{table}", sep="\n", end="\n\n")

    def notes(self, notes: Iterable[str]) -> None:
        if lines := [f"% {one_line(note)}" for note in dict.fromkeys(notes)]:
            print("\n".join(lines), end="\n\n")


FORMATS = {"markdown": Markdown(), "csv": Csv(), "latex": Latex()}
