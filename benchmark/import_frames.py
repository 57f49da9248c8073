"""Converts frames into the DQN Replay layout that pretraining and the probe read.

    python benchmark/import_frames.py atari_episodes_ordered/Pong --out data
    python benchmark/import_frames.py recordings --name MyRobot --every 4

A source is a file, or a folder that is searched: RL Unplugged's shards, a Minari dataset,
d4rl-atari's cache, .npy arrays, videos or images. Existing data is never replaced.
"""

import argparse
import gzip
import io
import itertools
import shlex
import signal
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import filelock
import numpy as np
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from import_datasets import Row, Source, find_datasets, walk
from import_recordings import IMAGES, find_recordings

from linear_probe import NO_ACTION, as_game, atomic
from rainbow_vit_atari import FIELDS

PADDING = 3  # rows of zeros before each episode
COMPRESSION = 4  # of gzip; as in rainbow_vit_atari.py


def grey_84(frame: np.ndarray) -> np.ndarray:
    """uint8 [H, W] or RGB [H, W, 3] -> [84, 84], as the Atari wrapper makes its frames."""
    if frame.ndim == 3:
        frame = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
    return cv2.resize(frame, (84, 84), interpolation=cv2.INTER_AREA)


def thinned(rows: Iterable[Row], every: int) -> Iterator[Row]:
    """One row in `every` of each episode, with the rewards and the end of those that it skips."""
    group: list[Row] = []
    for row in rows:
        group.append(row)
        if row.last or len(group) == every:
            yield group[0]._replace(reward=sum(each.reward for each in group), last=row.last)
            group = []
    if group:
        yield group[0]._replace(reward=sum(each.reward for each in group))


class Column:
    """A gzipped .npy that grows by rows. Its header, which holds their number, is written last.

    Gzip files may be joined end to end. The header is one of its own, uncompressed, and numpy pads
    it to one length whatever the number of rows.
    """

    def __init__(self, file: BinaryIO, field: str) -> None:
        self.file = file
        self.dtype = np.dtype(FIELDS[field])
        self.row_shape = (84, 84) if field == "observation" else ()
        self.rows = 0
        self.write_header()
        self.body = gzip.GzipFile("", "wb", COMPRESSION, file, mtime=0)

    def write_header(self) -> None:
        shape = (self.rows, *self.row_shape)
        header = io.BytesIO()
        description = {"descr": self.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, description)
        self.file.seek(0)
        self.file.write(gzip.compress(header.getvalue(), compresslevel=0, mtime=0))

    def add(self, value: Any) -> None:
        self.body.write(np.full(self.row_shape, value, self.dtype).tobytes())
        self.rows += 1

    def close(self) -> None:
        self.body.close()
        self.write_header()


def write(rows: Iterable[Row], fields: list[str], paths: dict[str, Path]) -> Counter:
    """Streams the rows into their files, which appear only once all are whole."""
    counts: Counter = Counter()
    with ExitStack() as drafts, ExitStack() as endings:
        columns = {}
        for field in fields:  # the observations come first, and so appear last
            columns[field] = Column(drafts.enter_context(atomic(paths[field])), field)
            endings.callback(columns[field].close)

        starts_episode = True
        for row in rows:
            if starts_episode:
                counts["episodes"] += 1
                for column, _ in itertools.product(columns.values(), range(PADDING)):
                    column.add(0)
            frame = grey_84(row.frame)
            values = {
                "observation": frame,
                "action": row.action,
                "reward": np.clip(row.reward, -1, 1),
                "terminal": row.last,
            }
            for field, column in columns.items():
                column.add(values[field])
            starts_episode = row.last
            counts["frames"] += 1
            counts["brightest"] = max(counts["brightest"], int(frame.max()))
            counts["black"] += not frame.any()
            counts["actions"] += row.action != NO_ACTION
        if not counts["frames"]:
            sys.exit(f"error: there is no frame for {paths['observation']}")
    return counts


def convert(source: Source, paths: dict[str, Path], every: int, max_frames: int | None) -> None:
    rows = itertools.islice(thinned(source.read(), every), max_frames)
    total = None if source.length is None else -(-source.length // every)
    if total and max_frames:
        total = min(total, max_frames)
    fields = ["observation", "terminal", *source.fields]
    with tqdm(rows, str(source.path), total, leave=False, unit=" frames", mininterval=1) as bar:
        counts = write(bar, fields, paths)

    print(
        f"{paths['observation']}: {counts['frames']:,} frames, {counts['episodes']:,} episodes and"
        f" {counts['actions']:,} actions, from {source.path}"
    )
    if counts["brightest"] < 32:
        print(f"warning: the brightest pixel is {counts['brightest']} of 255", file=sys.stderr)
    if counts["black"]:
        print(f"  {counts['black']:,} frames are all black; the scripts take those for padding")
    if counts["frames"] > 100_000 and source.checkpoint is None:
        print("  Pretraining reads the first 100,000 rows of a file, unless given --max-frames")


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
    for path in dict.fromkeys(path.expanduser() for path in paths):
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
        cure = "move it away" if source.checkpoint is not None else "change --checkpoint or --name"
        sys.exit(f"error: {existing[0]} exists; {cure}")
    return not existing


def parse_flags(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("sources", nargs="+", type=Path, metavar="SOURCE", help="files or folders")
    add("--out", type=Path, default=Path("data"), help="the folder for --data (default: data)")
    add("--name", help="the folder to make in it (default: the game, or the source's name)")
    add("--checkpoint", type=int, default=0, help="the number for a source that has none")
    add("--run", type=int, help="which of DQN Replay's five runs (default: the first there is)")
    add("--max-frames", type=int, help="the most to write to each file (default: all)")
    add("--every", type=int, default=1, help="keep one frame in so many; the agents see one in 4")
    args = parser.parse_args(argv)
    if (
        args.checkpoint < 0
        or args.every < 1
        or (args.max_frames is not None and args.max_frames < 1)
    ):
        parser.error("--every and --max-frames must be positive, and --checkpoint at least 0")
    if args.name is not None and (args.name in ("", "..") or Path(args.name).name != args.name):
        parser.error("--name is one folder's name, not a path; --out says where it goes")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_flags(argv)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:  # an exit removes the drafts
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    out = args.out.expanduser()
    planned = plan(find_sources(args.sources, args.run, args.name), out, args.checkpoint)

    try:
        lock = filelock.FileLock(out.resolve() / ".import.lock", timeout=0).acquire()
    except filelock.Timeout:
        sys.exit(f"error: another import is writing to {out}; wait for it, or change --out")
    except OSError as error:
        sys.exit(f"error: cannot write to {out} ({error.strerror}); change --out")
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
