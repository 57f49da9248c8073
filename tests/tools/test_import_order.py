"""The importer gives the same frames in the same order and episodes, or it refuses."""

import gzip
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import import_frames
import numpy as np
import pytest
import torch
from importing.order import episodes_of
from PIL import Image
from short_runs import parse, probe, spr
from toys import write_data

ACTIONS = ["LEFT", "RIGHT", "FIRE"]


def seconds(time):
    return int(time.timestamp())


# A scheme names step t of episode e, taken at some time.
READ = {
    "counter": lambda e, t, time: f"{t}",
    "padded": lambda e, t, time: f"frame-{t:05}",
    "every fourth": lambda e, t, time: f"run_{4 * t + 100}",
    "after a bracket": lambda e, t, time: f"Pong (USA)-{t}",
    "vlc": lambda e, t, time: f"vlcsnap-{time:%Y-%m-%d-%Hh%Mm%Ss%f}"[:-3],
    "negative": lambda e, t, time: f"t_{t - 3}",
    "action word": lambda e, t, time: f"{t:05}_{ACTIONS[t % 3]}",
    "score": lambda e, t, time: f"{t}_score{9 - t % 3}",
    "decimal": lambda e, t, time: f"{9.5 + t / 20:.2f}",
    "counter and time": lambda e, t, time: f"step{t}_{time.timestamp():.3f}",
    "clock": lambda e, t, time: f"{time:%Y-%m-%d_%H-%M-%S.%f}"[:-3],
    "clock alone": lambda e, t, time: f"{time - timedelta(hours=11):%H-%M-%S.%f}",
    "iso": lambda e, t, time: time.isoformat(),
    "compact clock": lambda e, t, time: f"cam_{time:%Y%m%d_%H%M%S_%f}",
    "whole seconds": lambda e, t, time: f"{datetime(2024, 12, 31, 23, 59, 55) + timedelta(0, t)}",
    "nanoseconds": lambda e, t, time: f"{seconds(time)}_{1000 * time.microsecond:09}",
    "simulated time": lambda e, t, time: f"{t * 7 // 10}_{t * 7 % 10}00000000",
    "a town's camera": lambda e, t, time: f"Town01_camera_{t:06}",
    "one episode's camera": lambda e, t, time: f"ep0_cam_{t:04}",
    "clock and camera": lambda e, t, time: f"{time:%Y-%m-%d_%H-%M-%S.%f}_left_cam",
    "counter and second": lambda e, t, time: f"frame{t:04}_{seconds(time)}",
    "action number": lambda e, t, time: f"frame_{t}_action={t % 3}",
    "days": lambda e, t, time: f"{datetime(2024, 12, 28) + timedelta(t):%Y-%m-%d}",
    "minutes": lambda e, t, time: f"{time + timedelta(minutes=t - 2):%Y-%m-%d_%H-%M}",
    "across noon": lambda e, t, time: f"{time - timedelta(hours=12):%Y-%m-%d_%H-%M-%S.%f}",
    "hours": lambda e, t, time: f"{datetime(2024, 1, 31, 1) + timedelta(hours=t):%Y%m%d_%H%M%S}",
    "start and counter": lambda e, t, time: f"2024-01-31_12-00-00_{t}",
}
READ_AS_EPISODES = {
    "demo": lambda e, t, time: f"demo_{e}_frame_{t}",
    "episode last": lambda e, t, time: f"step{t}_ep{e}",
    "cameras": lambda e, t, time: f"frame{t:03}_cam{e}",
    "episode and action": lambda e, t, time: f"ep{e}_{t}_{ACTIONS[t % 3]}",
    "episode and camera": lambda e, t, time: f"episode_{e}_front_view_{t}",
    "nine digits": lambda e, t, time: f"ep{e}_{t:09}",
    "episode and clock": lambda e, t, time: f"episode-{e}_{time:%Y%m%d_%H%M%S_%f}",
}
MAY_BE_REFUSED = {
    "unpadded ms": lambda e, t, time: f"{time:%Y-%m-%d_%H-%M-%S}_{time.microsecond // 1000}",
    "unpadded ns": lambda e, t, time: f"{seconds(time)}_{1000 * time.microsecond}",
    "short decimal": lambda e, t, time: f"{9.5 + t / 20:g}",
    "repr": lambda e, t, time: f"{time.timestamp()}",
    "day first": lambda e, t, time: f"{time:%d-%m-%Y_%H-%M-%S_%f}",
    "a day each": lambda e, t, time: f"{datetime(2024, 1, 28) + timedelta(t):%d-%m-%Y}",
    "compact days": lambda e, t, time: f"{datetime(2024, 1, 28) + timedelta(t):%d%m%Y}",
    "compact day first": lambda e, t, time: f"{time:%d%m%Y%H%M%S%f}",
    "compact month first": lambda e, t, time: f"{time:%m%d%Y%H%M%S.%f}",
    "no am or pm": lambda e, t, time: f"{time - timedelta(hours=11):%Y-%m-%d_%I-%M-%S.%f}",
    "no am, pm or day": lambda e, t, time: f"{time - timedelta(hours=11):%I-%M-%S.%f}",
    "no am, pm or second": lambda e, t, time: (
        f"{datetime(2024, 1, 31, 12, 57) + timedelta(minutes=t):%Y-%m-%d_%I-%M}"
    ),
    "midnight": lambda e, t, time: f"{time:%H-%M-%S.%f}",
    "twelve hours": lambda e, t, time: f"{time - timedelta(hours=11):%Y-%m-%d %I.%M.%S.%f %p}",
    "sign after a word": lambda e, t, time: f"lag{t - 3}",
    "hyphen or minus": lambda e, t, time: f"clip_-{t:04}",
    "lower-case pm": lambda e, t, time: f"{time - timedelta(hours=11):%Y-%m-%d_%I-%M-%S.%f}pm",
    "compact midnight": lambda e, t, time: f"{time:%H%M%S.%f}",
    "camera and clock": lambda e, t, time: f"camera_{time - timedelta(hours=11):%H%M%S_%f}",
    "camera's counter": lambda e, t, time: f"IMG_{(9996 + t) % 10000:04}",
    "three digits": lambda e, t, time: f"img{(997 + t) % 1000:03}",
    "five digits": lambda e, t, time: f"img{(99997 + t) % 100000:05}",
    "word first": lambda e, t, time: f"{ACTIONS[t % 3]}_{t}",
    "loss first": lambda e, t, time: f"loss{100 - t}_step{t}",
    "version-like": lambda e, t, time: f"1.{t + 1}",
}


def names_under(scheme, rng, lengths):
    """The clock crosses midnight at the end of a year."""
    time = datetime(2024, 12, 31, 23, 59, 58)
    interval = timedelta(milliseconds=int(rng.choice([170, 250, 333, 1100])))
    return [
        [f"{scheme(9 + e, t, time + t * interval)}.png" for t in range(length)]
        for e, length in enumerate(lengths)
    ]


@pytest.mark.parametrize("name", READ | READ_AS_EPISODES | MAY_BE_REFUSED)
def test_names_give_the_true_order_or_a_refusal(name):
    scheme = (READ | READ_AS_EPISODES | MAY_BE_REFUSED)[name]
    rng = np.random.default_rng(0)
    for _ in range(30):
        lengths = rng.integers(5, 40, size=3 if name in READ_AS_EPISODES else 1)
        episodes = [list(map(Path, names)) for names in names_under(scheme, rng, lengths)]
        files = [file for episode in episodes for file in episode]
        try:
            found = episodes_of([files[i] for i in rng.permutation(len(files))])
        except SystemExit as refusal:
            assert name in MAY_BE_REFUSED
            assert sum(file.name in refusal.code for file in files) >= 2
        else:
            assert sorted(found.values()) == sorted(episodes)


@pytest.mark.parametrize(
    "names",
    [
        "0.png 0.jpg 1.png 1.jpg",
        "0_0.png 0_1.png 1_0.png 1_1.png",
        "0_0.png 1_0.png 2_1.png 3_1.png",
        "0_rgb.png 0_depth.png 1_rgb.png 1_depth.png",
        "pong_0.png pong_1.png alien_2.png",
        "0.png 1.png thumbnail.png",
        "left.png right.png",
        "1.000_rgb.png 1.011_depth.png 1.066_rgb.png",
        "ep1.0000.png ep1.0001.png ep2.0000.png",
        "vid1_000000000.png vid1_000000001.png vid2_000000000.png",
        "0_000000000.png 0_000000001.png 1_000000000.png",
        "0000000000_0.png 0000000000_1.png 0000000001_0.png",
        "shot0.1001.png shot0.1002.png shot1.1001.png",
        "frame000.0.png frame000.1.png frame001.0.png",
        "0_1706705999.png 1_1706705998.png 2_1706705998.png",
        "0_e0.png 1_e0.png 2_e1.png",
        "1.9.png 1.10.png 2.1.png 2.2.png",
        "12-00-58_5.png 12-00-58_25.png",
    ],
)
def test_two_sensible_readings_are_refused(names):
    with pytest.raises(SystemExit, match=r"error: \S+ and \S+ .*as in ep1_step2\.png"):
        episodes_of(list(map(Path, names.split())))


def test_two_recordings_with_unpadded_counters_stay_in_order():
    files = [Path(f"2024-01-31_{hour}-00-00_{t}.png") for hour in (12, 13) for t in range(12)]
    assert list(episodes_of(sorted(files)).values()) == [files]


def imported_episodes(source):
    shutil.rmtree("data", ignore_errors=True)
    import_frames.main([source, "--name", "mine"])
    arrays = {}
    for field in "observation", "terminal":
        with gzip.open(f"data/mine/{field}_0.gz") as file:
            arrays[field] = np.load(file)
    episodes = np.split(arrays["observation"], np.flatnonzero(arrays["terminal"])[:-1] + 1)
    return [episode[3:].tobytes() for episode in episodes]  # without the padding


def save_greys(name, values):
    Path(name).parent.mkdir(exist_ok=True)
    array = np.uint8(values)[:, None, None] * np.ones((84, 84), np.uint8)
    np.save(name, array)
    return array.tobytes()


@pytest.fixture(scope="module")
def kangaroo():
    """Random play. Its games open alike, a step or so apart, because of the no-ops."""
    env = spr.make_env("Kangaroo")
    env.reset(seed=0)
    rng = np.random.default_rng(0)
    episodes = []
    for _ in range(12):
        frames = [env.reset()[0], *(env.step(rng.integers(18))[0] for _ in range(60))]
        episodes.append(np.stack(frames))
    return episodes


def test_real_play_as_arrays_loses_no_episode(kangaroo):
    Path("play").mkdir()
    for e, episode in enumerate(kangaroo):
        np.save(f"play/new_ep{e}.npy", episode[:-1])
        np.save(f"play/new_ep{e}_second.npy", episode[1:])
    assert imported_episodes("play") == [episode[:-1].tobytes() for episode in kangaroo]


@pytest.mark.parametrize("name", READ_AS_EPISODES)
def test_real_play_as_images_keeps_its_order(name, kangaroo, capsys):
    Path("play").mkdir()
    names = names_under(READ_AS_EPISODES[name], np.random.default_rng(0), [61] * 2)
    for episode, files in zip(kangaroo, names, strict=False):
        for frame, file in zip(episode, files, strict=True):
            Image.fromarray(frame).save(f"play/{file}")
    assert imported_episodes("play") == [episode.tobytes() for episode in kangaroo[:2]]
    out = capsys.readouterr().out
    assert all(f"play/{files[0]} to {files[-1]}" in out for files in names)


@pytest.mark.parametrize(
    "episodes",
    [
        [[1, 2, 3, 4, 5, 6, 7], [2, 3, 4, 5, 6, 9, 9]],  # they part near the end
        [[5] * 6, [5] * 6],  # nothing moves
        [[1, 2, 3, 4, 5], [2, 3, 4, 5, 6], [3, 4, 5, 6, 7]],  # sliding windows
    ],
)
def test_arrays_that_are_only_like_copies_are_kept(episodes):
    saved = [save_greys(f"play/next_{e}.npy", values) for e, values in enumerate(episodes)]
    assert imported_episodes("play") == saved


def test_next_observations_of_several_episodes_are_not_imported_as_more_play():
    save_greys("play/observations.npy", [40, 41, 42, 50, 51, 52])
    save_greys("play/next_observations.npy", [41, 42, 43, 51, 52, 53])
    with pytest.raises(SystemExit, match=r"next_observations\.npy is named like a copy"):
        imported_episodes("play")


@pytest.mark.parametrize(
    ("name", "column", "lengths"),
    [
        ("dones", [0, 0, 0, 0, 0, 1], [7]),
        ("is_terminal", [0, 0, 1, 0, 0, 1], [3, 4]),
        ("episode_starts", [1, 0, 0, 1, 0, 0], [3, 4]),
    ],
)
def test_a_final_observation_stays_in_its_episode(name, column, lengths):
    save_greys("play/obs.npy", range(40, 47))
    np.save(f"play/{name}.npy", column)
    assert [len(episode) // 84**2 for episode in imported_episodes("play")] == lengths


def test_columns_go_with_the_same_numbers_and_never_replace_each_other(capsys):
    for name in "1_11", "11_1":
        save_greys(f"play/{name}_obs.npy", range(40, 46))
        np.save(f"play/{name}_actions.npy", [0] * 6)
    imported_episodes("play")
    assert "play/11_1_obs.npy goes with 11_1_actions.npy" in capsys.readouterr().out
    np.save("play/1_11_acts.npy", [1] * 6)
    with pytest.raises(SystemExit, match=r"both \S+ and \S+ hold actions"):
        imported_episodes("play")


@pytest.mark.parametrize("stride", [1, 4])
def test_a_lost_image_does_not_shift_the_actions(stride):
    """Seven images and six actions, as when the final frame has none. Then one image is lost."""
    Path("play").mkdir()
    for t in range(7):
        Image.new("L", (84, 84), 40 + t).save(f"play/{stride * t}.png")
    np.save("play/actions.npy", range(6))
    imported_episodes("play")

    Path(f"play/{stride * 3}.png").unlink()
    between = rf"{stride * 2}\.png and {stride * 4}\.png"
    with pytest.raises(SystemExit, match=rf"as between {between}.*actions\.npy"):
        imported_episodes("play")


@pytest.mark.parametrize("name", ["clock", "whole seconds", "nanoseconds", "counter and second"])
def test_actions_go_with_times_only_beside_a_counter(name):
    Path("play").mkdir()
    (names,) = names_under(READ[name], np.random.default_rng(0), [12])
    for t, file in enumerate(names):
        Image.new("L", (84, 84), 40 + t).save(f"play/{file}")
    np.save("play/actions.npy", range(11))
    if name == "counter and second":
        imported_episodes("play")
    Path("play", names[7]).unlink()
    with pytest.raises(SystemExit, match="a lost image could shift"):
        imported_episodes("play")


@pytest.mark.parametrize(("shape", "colour"), [((9, 3, 84, 84), True), ((9, 84, 84), False)])
def test_an_array_that_is_read_as_colour_is_named(shape, colour, capsys):
    np.save("obs.npy", np.random.default_rng(0).integers(1, 255, shape, np.uint8))
    imported_episodes("obs.npy")
    assert ("as RGB colour, such as obs.npy" in capsys.readouterr().out) == colour


def test_a_column_that_is_passed_over_is_named(capsys):
    save_greys("play/pong.npy", range(40, 46))
    np.save("play/dones.npy", [0, 0, 1, 0, 0, 1])
    imported_episodes("play/pong.npy")
    assert "play/dones.npy is not read" in capsys.readouterr().err


def test_a_folder_named_in_two_ways_is_read_once(capsys):
    save_greys("play/pong.npy", range(40, 46))
    import_frames.main(["play", str(Path("play").absolute())])
    assert "6 frames, 1 episodes" in capsys.readouterr().out


def test_the_probe_reads_on_through_short_episodes():
    """Each episode is 3 rows of padding and 4 frames, and so gives 2 observations."""
    frames = np.tile([0, 0, 0, 9, 9, 9, 9], 200).astype(np.uint8)[:, None, None]
    frames = frames * np.ones((84, 84), np.uint8)
    write_data(Path("data/Pong"), 0, observation=frames, action=np.zeros(1400, np.int32))
    data = probe.Dataset(parse("probe", "--train-size 300 --test-size 70"), torch.device("cpu"))
    assert len(data.labels) == 370 and data.observe(torch.arange(370)).min() > 0
    with pytest.raises(SystemExit, match=r"gives 400 observations.*lower --train-size"):
        probe.Dataset(parse("probe", "--train-size 300 --test-size 71"), torch.device("cpu"))
