"""Converts frames into the DQN Replay layout that pretraining and the probe read.

python benchmark/import_frames.py atari_episodes_ordered/Pong --out data

python benchmark/import_frames.py recordings --name MyRobot --every 4

A source is a file, or a folder that is searched: RL Unplugged's shards, a Minari dataset,
d4rl-atari's cache, .npy arrays, videos or images. Existing data is never replaced.
"""

import fcntl
import shlex
import signal
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from importing.datasets import find_datasets
from importing.recordings import IMAGES, find_recordings
from importing.rows import Source, walk
from importing.writer import convert

from linear_probe import as_game
from rainbow_vit_atari import FIELDS


@dataclass
class Args:
    sources: tyro.conf.Positional[list[Path]]
    """files or folders"""
    out: Path = Path("data")
    """the folder for --data"""
    name: str | None = None
    """the folder to make in it; by default the game, or the source's name"""
    checkpoint: int = 0
    """the number for a source that has none"""
    run: int | None = None
    """which of DQN Replay's five runs; by default the first there is"""
    max_frames: int | None = None
    """the most to write to each file; by default all"""
    every: int = 1
    """keep one frame in so many; the agents see one in 4"""

    def __post_init__(self) -> None:
        if not self.sources:
            sys.exit("error: name a file or folder to import")
        if self.every < 1 or (self.max_frames is not None and self.max_frames < 1):
            sys.exit("error: --every and --max-frames must be positive")
        if self.checkpoint < 0:
            sys.exit("error: --checkpoint must be at least 0")
        if self.name is not None and (self.name in ("", "..") or Path(self.name).name != self.name):
            sys.exit("error: --name is one folder's name, not a path; --out says where it goes")


def left_out(path: Path, datasets: list[Source]) -> list[Path]:
    own = {source.path for source in datasets}  # files, or Minari's folders
    own |= {
        x.with_name(f"{field}.gz") for x in own if x.name == "observation.gz" for field in FIELDS
    }
    return [file for file in walk(path) if own.isdisjoint([file, *file.parents])]


def find_sources(paths: list[Path], run: int | None, name: str | None) -> list[Source]:
    """Each file of a published dataset is a source. So are all recordings of one name together."""
    sources = []
    recordings: dict[str, list[Path]] = {}
    expanded = [path.expanduser() for path in paths]
    for path in {path.resolve(): path for path in expanded}.values():  # each once
        if not path.exists():
            sys.exit(f"error: there is no {path}")
        if datasets := find_datasets(list(walk(path))):
            sources += datasets
            for file in left_out(path, datasets):
                print(f"warning: {file} is no part of a dataset; name it alone", file=sys.stderr)
        else:
            own_name = path.resolve().name if path.is_dir() else path.stem
            if path.is_file() and path.suffix.lower() in IMAGES:
                own_name = path.resolve().parent.name
            recordings.setdefault(name or own_name, []).append(path)
    sources = of_one_run(sources, run)
    if name and len({source.name for source in sources}) > 1:
        sys.exit("error: --name would mix several games in one folder; import one at a time")
    sources += [find_recordings(key, group) for key, group in recordings.items()]
    return [each._replace(name=name or as_game(each.name) or each.name) for each in sources]


def of_one_run(sources: list[Source], run: int | None) -> list[Source]:
    """DQN Replay has five training runs of each game, and the layout holds one."""
    runs: dict[str, set[int]] = {}
    for source in sources:
        if source.run is not None:
            runs.setdefault(source.name, set()).add(source.run)
    chosen = {game: min(numbers) if run is None else run for game, numbers in runs.items()}
    for game, numbers in runs.items():
        if chosen[game] not in numbers:
            sys.exit(f"error: {game} has the runs {sorted(numbers)}; change --run")
        if len(numbers) > 1 and run is None:
            print(f"{game} has the runs {sorted(numbers)}. Taking the first; --run picks another")
    return [each for each in sources if each.run is None or each.run == chosen[each.name]]


def plan(sources: list[Source], out: Path, first: int) -> list[tuple[Source, dict[str, Path]]]:
    """Each source with its files. Those with no number of their own count up from `first`."""
    planned = []
    unnumbered: Counter = Counter()
    origins: dict[Path, Path] = {}
    for source in sources:
        number = source.checkpoint
        if number is None:
            number = first + unnumbered[source.name]
            unnumbered[source.name] += 1
        paths = {field: out / source.name / f"{field}_{number}.gz" for field in FIELDS}
        if (other := origins.setdefault(paths["observation"], source.path)) != source.path:
            sys.exit(f"error: {other} and {source.path} would both be {paths['observation']}")
        planned.append((source, paths))
    return planned


def is_wanted(source: Source, paths: dict[str, Path]) -> bool:
    """A dataset's checkpoint that is there already is skipped, so that a long import resumes."""
    existing = [path for path in paths.values() if path.exists()]
    if source.checkpoint is not None and paths["observation"] in existing:
        print(f"{paths['observation']} exists and is kept; {source.path} is not read")
    elif existing:
        fix = f"leave {source.path} out if it is imported already, or change --checkpoint or --name"
        if source.checkpoint is not None:
            fix = "move it away"
        sys.exit(f"error: {existing[0]} exists; {fix}")
    return not existing


def main(argv: list[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:  # an exit removes the drafts
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    out = args.out.expanduser()
    planned = plan(find_sources(args.sources, args.run, args.name), out, args.checkpoint)

    try:
        out.resolve().mkdir(parents=True, exist_ok=True)
        lock = (out / ".import.lock").open("w")
    except OSError as error:
        sys.exit(f"error: cannot write to {out} ({error.strerror}); change --out")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"error: another import is writing to {out}; wait for it, or change --out")
    except OSError:
        print(f"warning: {out} has no locks, so start no second import there", file=sys.stderr)
    with lock:
        for folder in {paths["observation"].parent for _, paths in planned}:
            for draft in folder.glob(".*.partial"):  # those that a kill left
                draft.unlink()
        for source, paths in [each for each in planned if is_wanted(*each)]:
            folder = paths["observation"].parent
            try:
                folder.resolve().mkdir(exist_ok=True)
            except OSError as error:
                sys.exit(f"error: cannot write to {folder} ({error}); change --out or --name")
            try:
                convert(source, paths, args.every, args.max_frames)
            finally:
                if not any(folder.iterdir()):
                    folder.rmdir()
    print(f"To pretrain on it: python tov_vicreg_pretrain.py --data {shlex.quote(str(out))}")


if __name__ == "__main__":
    main()
