"""benchmark/import_frames.py, on sources written by each format's own library."""

import gzip
import io
import shlex
import signal
import tracemalloc
import warnings
import weakref
from pathlib import Path

import av
import gymnasium as gym
import import_frames
import numpy as np
import pytest
import tfrecord
import torch
from importing import pixels as import_pixels
from importing import writer as import_writer
from PIL import Image
from short_runs import parse, pretrain, probe
from toys import write_array

CPU = torch.device("cpu")


def run(flags):
    import_frames.main(shlex.split(flags))


def unpacked(path):
    with gzip.open(path) as file:
        return np.load(file)


def imported(name, number=0):
    """Each field without the padding rows; a frame is its middle pixel."""
    files = {path.name.split("_")[0]: path for path in Path("data", name).glob(f"*_{number}.gz")}
    arrays = {field: unpacked(path) for field, path in files.items()}
    assert {field: x.dtype for field, x in arrays.items()}.items() <= import_frames.FIELDS.items()
    assert arrays["observation"].shape[1:] == (84, 84)
    arrays["observation"] = arrays["observation"][:, 42, 42]
    real = arrays["observation"] > 0
    assert (~real).sum() == 3 * (1 + arrays["terminal"][:-1].sum())
    return {field: x[real].tolist() for field, x in arrays.items()}


def ends(*lengths):
    return [int(t == length - 1) for length in lengths for t in range(length)]


def frames(values, shape=(84, 84)):
    return np.stack([np.full(shape, value, np.uint8) for value in values])


def files_under(folder="data"):
    return [path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock"]


def samples():
    data = pretrain.Dataset(parse("pretrain", "--max-frames 1000"), CPU)
    return len(data.starts)


def png(frame):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG")
    return file.getvalue()


def write_shard(path, *games, terminal=True):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = tfrecord.TFRecordWriter(str(path))
    for values in games:
        writer.write(
            {
                "observations": ([png(frame) for frame in frames(values)], "byte"),
                "actions": ([value % 4 for value in values], "int"),
                "clipped_rewards": ([float(value % 2) for value in values], "float"),
                "discounts": ([1.0] * (len(values) - 1) + [1.0 - terminal], "float"),
            }
        )
    writer.close()
    path.write_bytes(gzip.compress(path.read_bytes()))
    return path


def write_d4rl(folder, values):
    values = np.array(values)
    write_array(Path(folder, "observation.gz"), frames(values))
    write_array(Path(folder, "action.gz"), (values % 4).astype(np.int32))
    write_array(Path(folder, "terminal.gz"), (values == 9).astype(np.uint8))
    return Path(folder, "observation.gz")


def write_minari(monkeypatch, env, actions, name="atari/breakout/expert-v0", episodes=1):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").absolute()))
    observations = [env.reset(seed=1)[0], *(env.step(action)[0] for action in actions)]
    steps = {
        "observations": np.stack(observations),
        "actions": np.array(actions),
        "rewards": [4.0] * len(actions),
        "terminations": [False] * len(actions),
        "truncations": ends(len(actions)),
    }
    buffers = [EpisodeBuffer(id=i, **steps) for i in range(episodes)]
    with warnings.catch_warnings(action="ignore"):  # about the author, and the like
        minari.create_dataset_from_buffers(name, buffers, env=env, jpeg_encoding=False)
    return np.stack(observations)


def write_video(path, values, codec="mpeg4"):
    Path(path).parent.mkdir(exist_ok=True)
    with av.open(str(path), "w") as video:
        stream = video.add_stream(codec, rate=15, width=96, height=64)
        for frame in frames(values, (64, 96, 3)):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        video.mux(stream.encode())
    return Path(path)


def write_images(folder, values, suffix="png"):
    Path(folder).mkdir(parents=True)
    for t, frame in enumerate(frames(values, (50, 70, 3))):
        Image.fromarray(frame).save(Path(folder, f"frame{t}.{suffix}"))
    return Path(folder, f"frame1.{suffix}")


def write_npy(path, values):
    np.save(path, frames(values))
    return Path(path)


def test_rl_unplugged(capsys):
    write_shard("rlu/Breakout/run_1-00007-of-00050", range(1, 21), range(31, 34))
    write_shard("rlu/Breakout/run_1-00049-of-00050", [5, 6, 7], terminal=False)
    write_shard("rlu/Breakout/run_2-00007-of-00050", [99])
    run("rlu")
    values = [*range(1, 21), 31, 32, 33]
    assert imported("Breakout", 7) == {
        "observation": values,
        "action": [-1 if value in (20, 33) else value % 4 for value in values],
        "reward": [value % 2 for value in values],
        "terminal": ends(20, 3),
    }
    assert imported("Breakout", 49)["action"] == [1, 2, 3]
    assert samples() == 12
    assert "runs [1, 2]" in capsys.readouterr().out

    run("rlu --run 2")
    assert "observation_7.gz exists and is kept" in capsys.readouterr().out
    run("rlu --run 2 --name second")
    assert imported("second", 7)["observation"] == [99]
    with pytest.raises(SystemExit, match=r"Breakout has the runs \[1, 2\]"):
        run("rlu --run 3")


def test_d4rl_ataris_cache():
    write_d4rl(".d4rl/datasets/Breakout/1/50", [0, 0, 0, 7, 8, 9, 20, 21, 0, 0, 0, *range(30, 40)])
    run(".d4rl")
    values = [7, 8, 9, 20, 21, *range(30, 40)]
    assert imported("Breakout", 50) == {
        "observation": values,
        "action": [value % 4 for value in values],
        "terminal": ends(3, 2) + [0] * 10,
    }
    run(".d4rl/datasets/Breakout/1/50 --max-frames 4 --name few")
    assert imported("few", 50)["observation"] == values[:4]


@pytest.mark.slow
@pytest.mark.parametrize("full", [False, True])
def test_minari_against_the_emulator(full, monkeypatch):
    env = gym.make("ALE/Breakout-v5", full_action_space=full)
    meanings = env.unwrapped.get_action_meanings()
    actions = [t % 5 if full else t % 4 for t in range(20)]
    observations = write_minari(monkeypatch, env, actions)
    run("minari")
    minimal = ["NOOP", "FIRE", "RIGHT", "LEFT"]
    labels = [minimal.index(meanings[a]) if meanings[a] in minimal else -1 for a in actions]
    path = Path("data/Breakout/observation_0.gz")
    assert probe.read_column(path, "action")[3:].tolist() == [*labels, -1]
    assert probe.read_column(path, "reward")[3:].tolist() == [1] * 20 + [0]
    assert probe.read_column(path, "terminal")[3:].tolist() == ends(21)
    assert samples() == 13

    # The last frame is what the scripts' own wrapper makes of the emulator's grey screen.
    screen = env.unwrapped.ale.getScreenGrayscale()
    made = unpacked(path)[3:].astype(int)
    assert np.abs(made[-1] - import_writer.cv2.resize(screen, (84, 84), interpolation=3)).max() <= 1
    assert np.array_equal(made, [import_writer.grey_84(frame) for frame in observations])


def test_minari_without_pictures(monkeypatch):
    write_minari(monkeypatch, gym.make("CartPole-v1"), [0, 1], "cartpole/test-v0")
    with pytest.raises(SystemExit, match="not images"):
        run("minari")


VALUES = list(range(20, 220, 10))
GREY = frames(VALUES, (30, 40))
STACKS = np.stack([np.roll(GREY, shift, axis=0) for shift in (3, 2, 1, 0)], axis=1)
RED = np.stack([GREY, 0 * GREY, 0 * GREY], axis=3)


@pytest.mark.parametrize(
    ("array", "weight"),
    [
        (GREY, 1),
        (np.asfortranarray(GREY), 1),
        (GREY.astype(np.int64), 1),
        (GREY.astype(np.float32), 1),
        (GREY / 255, 1),
        (np.where(np.arange(40) == 0, 1.0001, GREY / 255), 1),
        (GREY[:, None], 1),
        (GREY[..., None], 1),
        (STACKS, 1),
        (STACKS[:, 1:], 1),
        (STACKS.transpose(0, 2, 3, 1), 1),
        (RED, 0.299),
        (RED.transpose(0, 3, 1, 2) / 255, 0.299),
        (np.concatenate([RED, np.full_like(RED[..., :1], 255)], axis=3), 0.299),
    ],
)
def test_arrays_in_every_usual_form(array, weight):
    np.save("mine.npy", array)
    run("mine.npy")
    expected = [round(weight * value) for value in VALUES]
    assert imported("mine") == {"observation": expected, "terminal": ends(20)}


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (GREY / 127.5 - 1, "its values run from -0.8"),
        (GREY / 100, "its values run from 0.2 to 2.1"),
        (GREY * np.nan, "its values run from nan"),
        (STACKS[::-1], "neither colours nor frames in order"),
        (np.stack([GREY] * 6), r"its shape is \(6, 20, 30, 40\)"),
        (RED[0], r"its shape is \(30, 40, 3\)"),
        (GREY[:0], "there is no frame"),
        (np.array([{}]), "a .npy array of numbers"),
        (np.arange(5), "has no dataset"),
    ],
)
def test_an_array_that_cannot_be_read_rightly_is_refused(array, message):
    np.save("mine.npy", array)
    with pytest.raises(SystemExit, match=message):
        run("mine.npy")
    assert files_under() == []


def test_actions_and_ends_beside_the_frames():
    Path("lab").mkdir()
    for episode, values in (10, [50, 60, 70]), (2, [1, 2, 3, 4, 5]):
        write_npy(f"lab/ep{episode}_obs.npy", values)
        write_npy(f"lab/ep{episode}_next_obs.npy", [*values[1:], 99])
    np.save("lab/ep2_actions.npy", [[3], [0], [1], [2], [3]])
    np.save("lab/ep2_terminated.npy", [False, True, False, False, False])
    np.save("lab/ep2_truncated.npy", [0.0, 0.0, 1.0, 0.0, 0.0])
    np.save("lab/actions_ep10.npy", [5.0, 6.0])  # none at the final frame
    run("lab")
    assert imported("lab") == {
        "observation": [1, 2, 3, 4, 5, 50, 60, 70],
        "action": [3, 0, 1, 2, 3, 5, 6, -1],
        "terminal": ends(2, 1, 2, 3),
    }
    run("lab/ep2_obs.npy --name one")
    assert imported("one")["action"] == [3, 0, 1, 2, 3]

    for column, message in ([1], "has 1 values"), ([0.5, 1], "count from 0"):
        np.save("lab/actions_ep10.npy", column)
        with pytest.raises(SystemExit, match=message):
            run("lab --out other")
    np.save("lab/dones.npy", [1])
    with pytest.raises(SystemExit, match=r"which frames lab/dones\.npy goes with"):
        run("lab --out other")
    assert files_under("other") == []


def test_image_folders_are_episodes_in_counting_order():
    write_images("shots/take10", [200, 210], "JPG")
    write_images("shots/take2", range(1, 13))
    Path("shots/take2/._frame1.png").write_bytes(b"\0\5")
    Path("shots/take2/Thumbs.db").write_bytes(b"\0\5")
    Image.fromarray(np.full((50, 70), 13 * 257, np.uint16)).save("shots/take2/frame12.png")
    np.save("shots/take2/actions.npy", np.arange(13))
    np.save("shots/take2/rewards.npy", np.arange(13) == 6)
    run("shots")
    assert imported("shots")["observation"] == [*range(1, 14), 200, 210]
    run("shots --every 5 --name thin")
    assert imported("thin") == {
        "observation": [1, 6, 11, 200],
        "action": [0, 5, 10, -1],
        "reward": [0, 1, 0, 0],
        "terminal": ends(3, 1),
    }
    small = Image.new("L", (9, 9))
    for pages, message in ([], r"it is \(9, 9\)"), ([small], "it has several pages"):
        small.save("shots/take2/frame13.tif", save_all=True, append_images=pages)
        with pytest.raises(SystemExit, match=rf"frame13\.tif as an image: {message}"):
            run("shots --name other")


def test_images_given_one_by_one(capsys):
    write_images("shots", [1, 2, 3, 4, 5])
    run(" ".join(map(str, sorted(Path("shots").iterdir(), reverse=True))))
    assert imported("shots") == {"observation": [1, 2, 3, 4, 5], "terminal": ends(5)}
    out, err = capsys.readouterr()
    assert "Reading shots/frame0.png to frame4.png" in out
    assert "the brightest pixel is 5 of 255" in err


def test_colours_after_a_grey_opening_are_not_a_stack():
    np.save("mine.npy", np.concatenate([np.full((70, 30, 40, 3), 9, np.uint8), RED]))
    run("mine.npy")
    assert imported("mine")["observation"][-1] == round(0.299 * VALUES[-1])


def test_a_file_for_each_observation_is_refused():
    Path("steps").mkdir()
    for step in range(5):
        np.save(f"steps/{step}.npy", STACKS[step])
    with pytest.raises(SystemExit, match="look like one observation each"):
        run("steps")


def test_episode_starts_and_files_that_are_not_read(capsys):
    Path("lab/data").mkdir(parents=True)
    write_npy("lab/data/video1.npy", VALUES)
    np.save("lab/data/video1_episode_starts.npy", np.isin(range(20), [0, 8]))
    Path("lab/data/metadata.json").write_text("{}")
    Path("lab/data/video1_actions.csv").write_text("1")
    run("lab")
    assert imported("lab")["terminal"] == ends(8, 12)
    assert "video1_actions.csv is not read" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_videos(suffix):
    write_video(f"clips/a: 1.{suffix}", VALUES)
    write_video(f"clips/b.{suffix}", [100] * 5)
    np.save("clips/b_actions.npy", [1] * 5)
    run("clips --name Pong")
    found = imported("Pong")
    assert found["observation"] == pytest.approx(VALUES + [100] * 5, abs=3)  # it is lossy
    assert (found["terminal"], found["action"]) == (ends(20, 5), [-1] * 20 + [1] * 5)


def test_a_phones_rotated_video_is_turned_upright():
    frame = np.zeros((64, 96, 3), np.uint8)
    frame[:, 48:] = 200  # turned anticlockwise, the right half is the top
    with av.open("phone.mp4", "w") as video:
        stream = video.add_stream("mpeg4", rate=15, width=96, height=64)
        stream.set_display_rotation(90)
        video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")) + stream.encode())
    run("phone.mp4")
    upright = unpacked("data/phone/observation_0.gz")[-1]
    assert upright[:40].min() > 180 and upright[44:].max() < 20


def test_every_file_is_imported_or_named(capsys):
    Path("lab").mkdir()
    write_npy("lab/obs.npy", VALUES[:-1])
    others = ["nextObs.npy", "obs_tp1.npy", "obs2.npy"]
    for name in others:
        write_npy(f"lab/{name}", VALUES[1:])
    np.save("lab/positions.npy", np.ones((19, 2)))
    for name in "ep4.npz", "ep5.rm":
        Path("lab", name).write_bytes(b"?")
    write_d4rl("cache/Pong/1/1", VALUES)
    write_npy("cache/mine.npy", VALUES)
    run("lab cache")
    assert imported("lab")["observation"] == VALUES[:-1]
    said = "".join(capsys.readouterr())
    for name in *others, "positions.npy", "ep4.npz", "ep5.rm", "mine.npy":
        assert name in said
    assert "action.gz" not in said


def test_max_frames_hides_no_mismatch():
    Path("lab").mkdir()
    write_npy("lab/observations.npy", VALUES)
    np.save("lab/actions.npy", np.ones(80))
    with pytest.raises(SystemExit, match="has 80 values"):
        run("lab --max-frames 12")


def test_a_gifs_merged_frames_are_restored_and_half_a_gif_is_refused():
    values = [50, 60, 60, 60, 70, 80, 80, 90]
    first, *rest = map(Image.fromarray, frames(values))
    first.save("ep.gif", save_all=True, append_images=rest, duration=[60, 70] * 4)
    with Image.open("ep.gif") as gif:
        assert gif.n_frames == 5
    run("ep.gif")
    assert imported("ep")["observation"] == values
    Path("half.gif").write_bytes(Path("ep.gif").read_bytes()[:-100])
    with pytest.raises(SystemExit, match="cut short"):
        run("half.gif")


@pytest.mark.parametrize(
    ("suffix", "times", "shown"),
    [("avi", [0, 1, 2, 7, 8, 9], 6), ("mp4", range(-30, 6), 6)],
    ids=["dropped", "hidden by an edit list"],
)
def test_a_sound_video_with_fewer_frames_than_it_counts(suffix, times, shown):
    with av.open(f"clip.{suffix}", "w", options={"avoid_negative_ts": "disabled"}) as video:
        stream = video.add_stream("mpeg4", rate=15, width=96, height=64, options={"g": "5"})
        for time, pixels in zip(times, frames([99] * len(times), (64, 96, 3)), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = time
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    with av.open(f"clip.{suffix}") as video:
        assert sum(packet.size > 0 for packet in video.demux()) < video.streams.video[0].frames
    run(f"clip.{suffix}")
    assert len(imported("clip")["observation"]) == shown


@pytest.mark.parametrize(
    ("degrees", "flips", "corner"),
    [
        (0, {"hflip": True}, (0, 1)),
        (0, {"vflip": True}, (1, 0)),
        (180, {}, (1, 1)),
        (270, {}, (0, 1)),
    ],
)
def test_a_mirrored_video_is_imported_as_it_is_shown(degrees, flips, corner):
    frame = np.zeros((64, 96, 3), np.uint8)
    frame[:32, :48] = 200
    with av.open("clip.mp4", "w") as video:
        stream = video.add_stream("mpeg4", rate=15, width=96, height=64)
        stream.set_display_rotation(degrees, **flips)
        video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")) + stream.encode())
    run("clip.mp4")
    corners = unpacked("data/clip/observation_0.gz")[-1][::83, ::83]
    assert np.argwhere(corners > 100).tolist() == [list(corner)]


def test_drafts_that_a_kill_left_are_removed():
    write_npy("mine.npy", VALUES)
    Path("data/mine").mkdir(parents=True)
    Path("data/mine/.action_0.gz.partial").touch()
    run("mine.npy")
    assert not list(Path("data").rglob("*.partial"))


def test_an_array_is_mapped_once_at_a_time(monkeypatch):
    maps = []
    open_memmap = np.lib.format.open_memmap

    def watched(*given, **options):
        assert not any(earlier() is not None for earlier in maps)
        maps.append(weakref.ref(array := open_memmap(*given, **options)))
        return array

    np.save("mine.npy", GREY / 255)
    monkeypatch.setattr(np.lib.format, "open_memmap", watched)
    run("mine.npy")
    assert len(maps) > 3


def minari_file(monkeypatch):
    write_minari(monkeypatch, gym.make("ALE/Breakout-v5"), [0] * 5, "source/game-v0")
    return Path("minari").rename("source") / "source/game-v0/data/main_data.hdf5"


LONG = [1 + t % 250 for t in range(300)]
SOURCES = {
    "shard": lambda _: write_shard("source/Pong/run_1-00000-of-00050", VALUES, VALUES),
    "d4rl": lambda _: write_d4rl("source/Pong/1/1", LONG),
    "minari": minari_file,
    "npy": lambda _: write_npy("source/a.npy", VALUES),
    "image": lambda _: write_images("source/a", VALUES),
    **{
        suffix: lambda _, suffix=suffix: write_video(f"source/a.{suffix}", LONG)
        for suffix in ("mp4", "mkv", "avi")
    },
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_damaged_source_is_named_and_leaves_nothing(kind, monkeypatch):
    Path("source").mkdir()
    path = SOURCES[kind](monkeypatch)
    whole = path.read_bytes()
    for damaged in whole[: len(whole) // 2], b"<Error>AccessDenied</Error>", b"":
        path.write_bytes(damaged)
        with pytest.raises(SystemExit, match=r"^error: ") as stopped:
            run("source")
        assert str(path.parent) in stopped.value.code or not damaged
        assert not [x for x in Path("data").rglob("*") if x.suffix != ".lock"]
    path.write_bytes(whole)
    run("source")
    assert files_under()


def test_a_signal_leaves_nothing_and_data_is_never_replaced(monkeypatch):
    write_npy("mine.npy", VALUES)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(import_writer, "grey_84", lambda _: signal.raise_signal(signal.SIGTERM))
        run("mine.npy")
    assert files_under() == []
    run("mine.npy")
    write_npy("mine.npy", [7])
    with pytest.raises(
        SystemExit, match=r"observation_0\.gz exists; leave .* or change --checkpoint"
    ):
        run("mine.npy")
    run("mine.npy --checkpoint 1")
    assert [imported("mine", number)["observation"] for number in (0, 1)] == [VALUES, [7]]
    with pytest.raises(SystemExit, match="in the DQN Replay layout already"):
        run("data --out other")
    with pytest.raises(SystemExit, match="not a path"):
        run("mine.npy --name ../elsewhere")


@pytest.mark.parametrize("kind", ["shard", "d4rl", "npy"])
def test_memory_does_not_grow_with_the_source(kind, monkeypatch):
    monkeypatch.setattr(import_pixels, "CHUNK_BYTES", 2**18)
    peaks = []
    for size in 1, 1, 10:  # the first also imports the libraries
        folder = Path(f"source{len(peaks)}")
        folder.mkdir()
        if kind == "shard":
            write_shard(folder / "run_1-00000-of-00050", *[LONG[:100]] * size)
        elif kind == "d4rl":
            write_d4rl(folder / "1/1", LONG[:100] * size)
        else:
            write_npy(folder / "a.npy", LONG[:100] * size)
        tracemalloc.start()
        run(str(folder))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 900 * 84 * 84 / 4
