"""Finds the runs and score files under the paths that the report is given, and reads them."""

import os
import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from reporting.games import WHOLE_RUN
from reporting.methods import Method
from reporting.runs import add_run
from reporting.score_files import SUFFIXES, read_file, read_scores, set_budget


def folders_under(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, through links, with the names of its files."""
    seen = set()
    for folder, folders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        yield Path(folder), sorted(files)


def score_files(folder: Path, names: list[str]) -> Iterator[Path]:
    """Those that are not hidden, nor an editor's copies."""
    for file in (folder / name for name in names if not name.startswith((".", "~"))):
        if file.name.lower().removesuffix(".gz").endswith(SUFFIXES):
            yield file
        elif file.suffix.lower() in (".xlsx", ".xls", ".ods", ".jsonl"):
            print(f"warning: {file} is not read; save it as CSV", file=sys.stderr)
        elif file.is_symlink() and not file.exists():
            print(f"warning: {file} links to nothing, and is left out", file=sys.stderr)


def is_a_runs(results: Path) -> bool:
    """Other people's scores may be called results.json too."""
    return results.is_file() and b'"format"' in results.read_bytes()


def find_files(root: Path) -> tuple[list[Path], list[Path]]:
    """A folder's results, or if it has no runs its score files; and its unfinished runs."""
    results = []
    unfinished = []
    scores: list[Path] = []
    for folder, names in folders_under(root):
        if "results.json" in names:
            results.append(folder / "results.json")
        elif any(name in ("checkpoint.pt", "log.txt") or "tfevents" in name for name in names):
            unfinished.append(folder)
        if folder == root or not folder.name.startswith("."):  # as in .ipynb_checkpoints
            scores += score_files(folder, names)
    if not (unfinished or scores):
        sys.exit(f"error: there is no run or score file under {root}")
    if not (unfinished or any(map(is_a_runs, results))):
        return scores, []
    results_found = set(results)
    for file in scores:
        if file.with_name("results.json") not in results_found:
            print(f"warning: {file} lies among runs, and is read only if named", file=sys.stderr)
    return results, unfinished


def name_apart(pooled: list[Method], outside: list[tuple[Path, Method]]) -> None:
    """Where names are alike, runs gain their length, and pretraining and files their path."""
    uses = Counter((method.kind, method.name) for method in pooled)
    for method in pooled:
        if uses[method.kind, method.name] > 1 and method.kind == "pretraining":
            (((file, _),),) = method.runs.values()
            method.name = f"{method.name} ({file.parent})"
        if uses[method.kind, method.name] > 1 and method.steps != WHOLE_RUN:
            method.name = f"{method.name} ({method.steps:,} steps)"
    uses = Counter((method.kind, method.name) for method in pooled + [x for _, x in outside])
    for file, method in outside:
        if uses[method.kind, method.name] > 1:
            method.name = f"{method.name} ({file})"


def without(found: list[Path], excluded: Sequence[Path]) -> list[Path]:
    """Leaves out whatever is at or under an excluded path."""
    for path in excluded:
        if not any(each.resolve().is_relative_to(path.expanduser().resolve()) for each in found):
            sys.exit(f"error: --exclude {path} is none of the runs' folders, and holds none")
    roots = [path.expanduser().resolve() for path in excluded]
    return [each for each in found if not any(map(each.resolve().is_relative_to, roots))]


def read_paths(paths: list[Path], excluded: Sequence[Path] = ()) -> tuple[list[Method], list[Path]]:
    """The methods under some paths, and the folders of unfinished runs."""
    files: dict[Path, Path] = {}
    unfinished: set[Path] = set()
    for path in (path.expanduser() for path in paths):
        found, started = find_files(path) if path.is_dir() else ([path], [])
        unfinished.update(started)
        files |= {file.resolve(): file for file in found}
    kept = set(without([*files.values(), *unfinished], excluded))
    files = {real: file for real, file in files.items() if file in kept}

    methods: dict[tuple, Method] = {}
    outside: list[tuple[Path, Method]] = []
    for file in tqdm(files.values(), "reading", unit="file", leave=False, delay=2):
        try:
            for name, (contents, budget, in_frames) in read_file(file).items():
                if "format" in contents:
                    add_run(methods, file, contents)
                else:
                    method = read_scores(file, contents)
                    method.name = name or method.name
                    set_budget(method, budget, in_frames)
                    outside.append((file, method))
        except KeyError as error:
            sys.exit(f"error: cannot read {file} as a run: it has no {error}")
        except (OSError, EOFError, ValueError, TypeError, zlib.error) as error:
            sys.exit(f"error: cannot read {file}: {error}")

    pooled = list(methods.values())
    own_tasks = {task for method in pooled if method.kind == "dmc" for task in method.scores}
    for _, method in outside:  # a file of the user's own environments goes with their runs
        if method.scores.keys() & own_tasks:
            method.kind = "dmc"
    name_apart(pooled, outside)
    return pooled + [method for _, method in outside], sorted(unfinished & kept)
