"""The DQN Replay format: what Rainbow writes, and what pretraining and the probe read."""

import gzip
import io
import shlex
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import tyro
from short_runs import parse, pretrain, probe, rainbow, signal_at, train
from spies import Spy
from toys import policy, write_array, write_data

CPU, PONG = torch.device("cpu"), Path("data/Pong")


def counting(lengths=(20, 5, 30), padding=3):
    """Games whose frames count from 1 upward, with a jump of 10 between games."""
    numbers, terminal = [], []
    for game, length in enumerate(lengths):
        first = 1 + sum(lengths[:game]) + 10 * game
        numbers += [0] * padding + list(range(first, first + length))
        terminal += [0] * (padding + length - 1) + [1]
    numbers = np.array(numbers, np.uint8)
    return {
        "observation": np.tile(numbers[:, None, None], (1, 84, 84)),
        "action": (numbers % 6).astype(np.int32),
        "terminal": np.array(terminal, np.uint8),
    }


def samples(flags=""):
    """The frame numbers of every sample that pretraining would see in two epochs."""
    data = pretrain.Dataset(parse("pretrain", f"--max-frames 1000 --batch-size 2 {flags}"), CPU)
    batches = [data.batch(step)[..., 0, 0] for step in range(2 * data.batches)]
    return torch.cat(batches, 1).transpose(0, 1).tolist()


def triple(first, d=3):
    return [list(range(start, start + 3)) for start in (first + d, first, first + 2 * d)]


@pytest.mark.parametrize(("padding", "terminal"), [(3, True), (3, False), (0, True)])
def test_no_sample_crosses_an_end_or_rests_on_padding(padding, terminal):
    fields = counting(padding=padding)
    write_data(PONG, 0, **(fields if terminal else {"observation": fields["observation"]}))
    both = samples()
    first, second = both[: len(both) // 2], both[len(both) // 2 :]
    assert sorted(first) == sorted(second) == [triple(t) for t in (*range(1, 13), *range(46, 68))]
    assert first != second


def test_neighbour_distance_baselines_and_several_files():
    write_data(PONG, 0, **counting([8], padding=0))
    write_data(Path("data/ms_pacman"), 7, **counting([8], padding=0))
    assert sorted(samples("--neighbour-distance 1")) == [triple(t // 4, 1) for t in range(4, 20)]
    plain = samples("--ssl vicreg --games Ms.Pac-Man --max-frames 4")
    assert sorted(plain) == [[[1, 2, 3]]] * 2 + [[[2, 3, 4]]] * 2


def test_the_original_layout_with_stale_rows():
    for run, fields in (1, counting([40])), (2, counting([5] * 5)):
        logs = PONG / f"{run}/replay_logs"
        for field, array in fields.items():
            write_array(logs / f"$store$_{field}_ckpt.50.gz", array)
        write_array(logs / "add_count_ckpt.50.gz", np.array(15))
    assert sorted(samples()) == [triple(t // 2) for t in range(2, 10)]


def test_default_checkpoints_and_games():
    for number in 0, 1, 2, 25, 49:
        write_data(PONG, number, observation=counting()["observation"])
    write_data(Path("data/Alien"), 0, **counting())
    write_data(Path("data/Alien"), 1, **counting())
    Path("data/notes").mkdir()
    files = pretrain.find_sources(parse("pretrain"))
    assert [f"{path.parent.name} {path.stem[12:]}" for path in files] == [
        *("Alien 0", "Alien 1", "Pong 1", "Pong 25", "Pong 49")
    ]
    assert parse("pretrain", "--games pong,ALE/Alien-v5 Pong").games == ("Alien", "Pong")
    assert len(pretrain.Args().games) == 10


def test_the_start_of_a_huge_file_takes_only_its_own_memory():
    """The header promises 7 GB that are not there, so reading on would fail."""
    PONG.mkdir(parents=True)
    with gzip.open(path := PONG / "observation_1.gz", "wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (1_000_000, 84, 84)}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(counting([200])["observation"].tobytes())
    assert pretrain.valid_rows(path) == 999_999
    tracemalloc.start()
    starts = pretrain.read_frames(path, torch.empty(100, 84, 84, dtype=torch.uint8), 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(starts) == 95 and peak < 10e6


def repack(path, change):
    path.write_bytes(gzip.compress(change(gzip.decompress(path.read_bytes()))))


@pytest.mark.parametrize(
    ("name", "field", "damage"),
    [
        ("pretrain", "observation", lambda p: p.write_bytes(p.read_bytes()[:-200])),
        ("pretrain", "observation", lambda p: p.write_bytes(p.read_bytes()[:-8] + bytes(8))),
        ("pretrain", "observation", lambda p: repack(p, lambda npy: npy[:-9])),
        ("pretrain", "observation", lambda p: p.write_text("<Error>AccessDenied</Error>")),
        ("pretrain", "observation", lambda p: p.write_text("")),
        ("pretrain", "observation", lambda p: write_array(p, np.ones((64, 84, 80), np.uint8))),
        ("pretrain", "observation", lambda p: write_array(p, np.ones((64, 84, 84)))),
        ("pretrain", "observation", lambda p: repack(p, lambda npy: npy.replace(b"}", b" ", 1))),
        ("pretrain", "terminal", lambda p: write_array(p, np.zeros(63, np.uint8))),
        ("probe", "action", lambda p: p.unlink()),
        ("probe", "action", lambda p: repack(p, lambda npy: npy[:-9])),
        ("probe", "action", lambda p: write_array(p, np.zeros(65, np.int32))),
        ("probe", "action", lambda p: write_array(p, np.full(64, 17))),
    ],
)
def test_a_bad_file_is_named(name, field, damage):
    write_data(PONG, 0, **counting())
    damage(PONG / f"{field}_0.gz")
    with pytest.raises(SystemExit, match=f"data/Pong/{field}_0.gz"):
        train(name, "--max-frames 100" * (name == "pretrain"))


def test_random_play_says_so_and_repeats(capsys):
    datasets = [
        pretrain.Dataset(pretrain.Args(games=("Breakout",), max_frames=300, batch_size=2), CPU)
        for _ in "ab"
    ]
    assert "playing Breakout at random" in capsys.readouterr().err
    assert torch.equal(datasets[0].frames, datasets[1].frames)
    assert len(datasets[0].starts) in (300 - 8 * games for games in (2, 3))


@pytest.mark.parametrize(("label", "frame"), [("newest", 2), ("oldest", 0)])
def test_the_probes_labels_and_split(label, frame):
    write_data(PONG, 9, **counting([3]))
    write_data(PONG, 10, **counting([30, 70]))
    data = probe.Dataset(parse("probe", f"--label {label} --train-size 50"), CPU)
    numbers = (data.observe(torch.arange(59))[..., 0, 0] * 255).round().long()
    assert numbers[:, 0].tolist() == [*range(1, 29), *range(41, 63), *range(68, 77)]
    assert torch.equal(data.labels, numbers[:, frame] % 6)
    with pytest.raises(SystemExit, match=r"observation_9\.gz gives 1 observations"):
        probe.Dataset(parse("probe", "--checkpoint 9"), CPU)


@pytest.mark.parametrize("present", [False, True])
def test_the_probe_prints_a_command_that_makes_enough_data(present):
    if present:
        write_data(PONG, 0, **counting())
    with pytest.raises(SystemExit) as stopped:
        probe.main(probe.Args(env_id="pong", encoder="der"))
    python, script, *flags = shlex.split(stopped.value.code.splitlines()[-1])
    args = tyro.cli(rainbow.Args, args=flags)
    assert (python, script, args.env_id) == ("python", "rainbow_vit_atari.py", "PongNoFrameskip-v4")
    assert args.collect_steps > 120_000 and not (args.save_replay / "Pong").exists()


def test_weighted_f1_on_paper():
    labels, predictions = torch.tensor([[0, 0, 0, 1, 1, 2], [0, 0, 1, 1, 3, 0]])
    assert probe.weighted_f1(predictions, labels) == pytest.approx((3 * 2 / 3 + 2 * 1 / 2 + 0) / 6)
    assert probe.weighted_f1(0 * labels, labels) == pytest.approx(3 * (2 / 3) / 6)
    assert probe.weighted_f1(labels, labels) == 1


def saved(folder, checkpoint):
    files = (
        gzip.decompress((folder / f"{field}_{checkpoint}.gz").read_bytes())
        for field in rainbow.FIELDS
    )
    return [np.load(io.BytesIO(file)) for file in files]


def test_the_final_policy_plays_with_sticky_actions(monkeypatch):
    envs = Spy(monkeypatch).watch(rainbow, "make_env")
    agent = policy(lambda obs: torch.zeros(1), actions=4)
    assert len(list(rainbow.collect(agent, parse("rainbow", "--env-id Breakout"), steps=2))) == 2
    assert envs[0].result.unwrapped.ale.getFloat("repeat_action_probability") == 0.25


@pytest.mark.slow
def test_saved_data_row_by_row_against_the_emulator(monkeypatch):
    monkeypatch.setattr(rainbow, "MAX_FRAMES", 500)  # so that games end
    seen = []
    add = rainbow.ReplayBuffer.add
    monkeypatch.setattr(
        rainbow.ReplayBuffer, "add", lambda *row: seen.append(int(row[2])) or add(*row)
    )
    flags = "--total-timesteps 300 --learning-starts 290 --collect-steps 200 --eval-episodes 1"
    train("rainbow", f"--env-id Alien --save-replay data {flags}")

    for checkpoint, sticky, steps in (0, 0.0, 300), (1, 0.25, 200):
        columns = saved(Path("data/Alien"), checkpoint)
        assert [x.dtype for x in columns] == [np.uint8, np.int32, np.float32, np.uint8]
        env, rows, actions = rainbow.make_env("Alien", sticky), zip(*columns, strict=True), []
        for game, first_padding in enumerate(rows):
            assert not any(x.any() for row in (first_padding, next(rows), next(rows)) for x in row)
            expected, _ = env.reset(seed=None if game else 1)
            for frame, action, reward, terminal in rows:
                assert np.array_equal(frame, expected)
                expected, points, terminated, truncated, _ = env.step(action)
                assert (reward, terminal) == (np.sign(points), terminated or truncated)
                actions.append(action)
                if terminal:
                    break
        assert len(actions) == steps and game >= 1 and columns[2].any()
        assert checkpoint == 1 or actions == seen


@pytest.mark.slow
def test_data_can_be_saved_later_and_is_never_overwritten(toy_world, capsys):
    flags = "--env-id Alien --collect-steps 30 --save-replay"
    train("rainbow", f"{flags} first", "whole")
    with pytest.raises(SystemExit):
        train("rainbow", "--env-id Alien", each_step=signal_at(30))
    train("rainbow", "--env-id Alien")
    assert train("rainbow", f"{flags} later").steps == 0

    def files(folder):
        return {path.name: path.read_bytes() for path in Path(folder, "Alien").iterdir()}

    before = files("first")
    assert len(before) == 8 and files("later") == before
    train("rainbow", f"{flags} first --collect-steps 9")
    assert "observation_1.gz exists and is kept" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"first/Alien/\w+_0\.gz exists"):
        train("rainbow", f"{flags} first --seed 2", "other")
    assert files("first") == before and not Path("other").exists()


def test_of_two_runs_that_save_at_once_the_first_keeps_its_data(capsys):
    def steps():
        write_data(PONG, 0, action=np.arange(3))
        yield (np.ones((84, 84), np.uint8), 0, 0.0, False), {}

    rainbow.save_data(PONG, 0, steps())
    assert "action_0.gz holds other data and is kept" in capsys.readouterr().out
    assert [path.name for path in PONG.iterdir()] == ["action_0.gz"]
