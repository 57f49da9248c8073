"""Other people's copies of DQN Replay, and folders of their own, as the scripts find them."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from short_runs import parse, pretrain, probe, results, train
from toys import moving_block, write_array, write_data

CPU = torch.device("cpu")


def timed(times):
    """Frames whose pixels are their time."""
    times = np.array(times, np.uint8)
    return {"observation": np.tile(times[:, None, None], (1, 84, 84)), "action": times % 4}


def write_original(logs, number=1, add_count=None, **fields):
    for field, array in fields.items():
        write_array(Path(logs, f"$store$_{field}_ckpt.{number}.gz"), array)
    if add_count is not None:
        write_array(Path(logs, f"add_count_ckpt.{number}.gz"), np.array(add_count))


def loaded(flags=""):
    data = pretrain.Dataset(parse("pretrain", f"--max-frames 1000 {flags}"), CPU)
    return data


def numbers(files):
    return [int(re.search(r"(\d+)\.gz", file)[1]) for file in files]


@pytest.mark.parametrize(
    ("present", "pretraining", "probing"),
    [
        ([1, 5, 25, 50, 101, 201, 301, 401, 501], [1, 25, 50], 50),
        ([1, 5, 101, 501], [1, 5], 5),
        ([101, 201], [101, 201], 201),
        ([1, 25, 100, 101], [1, 25, 101], 101),
    ],
)
def test_sgis_numbers_are_not_late_play(present, pretraining, probing):
    for number in present:
        write_data(Path("data/Pong"), number, **timed(range(1, 61)))
    assert numbers(loaded().files) == pretraining
    assert probe.Dataset(parse("probe"), CPU).path.name == f"observation_{probing}.gz"
    assert numbers(loaded("--checkpoints 101").files) == [101]


def test_both_scripts_print_and_record_their_files(capsys):
    for number in 1, 25, 50, 501:
        write_data(Path("data/Pong"), number, **timed(range(1, 61)))
    files = [f"data/Pong/observation_{number}.gz" for number in (1, 25, 50)]
    for name, expected in ("pretrain", files), ("probe", files[-1:]):
        train(name, "--epochs 1", name)
        assert re.findall(r"\S+\.gz", capsys.readouterr().out) == expected
        assert results(name)["data_files"] == expected
        train(name, "--epochs 1", name)
        assert results(name)["data_files"] == expected


@pytest.mark.parametrize("added", [60, 61, 63, 80, 119, 120, 200])
def test_no_sample_crosses_a_rings_write_position(added):
    ring = np.zeros(60, int)
    for time in range(added):
        ring[time % 60] = 1 + time
    write_original("data/Pong/1/replay_logs", add_count=added, **timed(ring))
    in_order = [t for t in range(52) if ring[t + 8] - ring[t] == 8]
    assert loaded().starts.tolist() == in_order
    assert added != 80 or len(in_order) == 44

    data = probe.Dataset(parse("probe", "--train-size 40"), CPU)
    assert (data.frames[data.stacks][..., 0, 0].long().diff() == 1).all()


@pytest.mark.parametrize("name", ["MyRobot", "my robot, take 2", "[lab] *", "Köln", "2024"])
def test_a_folder_may_have_any_name(name):
    write_data(Path("data", name), 0, **moving_block(60))
    write_data(Path("data/pong"), 0, **moving_block(60))
    assert parse("pretrain").games == tuple(sorted([name, "Pong"]))
    train("pretrain", f"--games '{name}' --epochs 1", "tov")
    assert results("tov")["data_files"] == [f"data/{name}/observation_0.gz"]
    assert train("probe", f"--env-id '{name}/'").agent.linear.out_features == 2
    assert results()["env_id"] == name
    with pytest.raises(ValueError, match=f"--data holds .*{re.escape(name)}"):
        probe.Args(env_id="MyRobt")


def test_two_folders_that_spell_one_game_are_both_read():
    for name in "Pong", "pong-v2":
        write_data(Path("data", name), 0, **timed(range(1, 61)))
    assert [Path(file).parent.name for file in loaded().files] == ["Pong", "pong-v2"]
    assert probe.Dataset(parse("probe", "--env-id pong-v2"), CPU).path.parent.name == "pong-v2"


@pytest.mark.parametrize("depth", ["", "/Pong", "/Pong/2", "/Pong/2/replay_logs"])
def test_data_within_a_game(depth, monkeypatch):
    write_original("copy/dqn/Pong/2/replay_logs", **timed(range(1, 61)))
    assert len(loaded(f"--data copy/dqn{depth}").starts) == 52
    monkeypatch.chdir(f"copy/dqn{depth}")
    assert parse("pretrain", "--data .").games == ("Pong",)
    assert len(probe.Dataset(parse("probe", "--data ."), CPU).labels) == 29


@pytest.mark.parametrize("logs", ["Pong", "Pong/replay_logs", "Pong/run1/replay_logs"])
def test_original_files_copied_without_their_folders(logs):
    write_original(f"data/{logs}", **timed(range(1, 61)))
    assert list(pretrain.list_data(Path("data"))) == ["Pong"]


@pytest.mark.parametrize("data", [".", "my copy"])
def test_data_above_the_games_is_told_the_layout(data):
    write_original("my copy/dqn/Pong/1/replay_logs", **timed(range(1, 61)))
    wanted = "holds no <Game>/observation_<N>.gz, nor <Game>/<run>/replay_logs"
    with pytest.raises(ValueError, match=wanted):
        pretrain.Args(data=Path(data), games=("Pong",))
    with pytest.raises(SystemExit, match=wanted):
        train("probe", f"--data '{data}'")


def test_observations_alone_pretrain_and_the_probe_asks_for_actions():
    write_data(Path("data/Pong"), 50, observation=timed(range(1, 61))["observation"])
    assert len(loaded().starts) == 52
    with pytest.raises(SystemExit, match=r"No such file or directory: 'data/Pong/action_50\.gz"):
        train("probe")


def test_a_frame_with_no_action_is_no_label():
    fields = timed(range(1, 61))
    fields["action"] = np.where(np.arange(60) == 5, -1, fields["action"].astype(int))
    write_data(Path("data/Pong"), 0, **fields)
    data = probe.Dataset(parse("probe"), CPU)
    assert data.stacks[:5, -1].tolist() == [2, 3, 4, 6, 7]


def test_pretraining_says_what_it_skips_and_which_flag_reads_it(capsys):
    for run, number in (1, 1), (1, 2), (1, 25), (1, 49), (1, 50), (2, 1):
        write_original(f"data/Pong/{run}/replay_logs", number, **timed(range(1, 61)))

    def skipped(flags):
        loaded(flags)
        return [line for line in capsys.readouterr().out.splitlines() if "skipping" in line]

    parts, rows, run = skipped("--max-frames 40")
    assert "[2, 49]" in parts and "--checkpoints" in parts
    assert "first 40 rows" in rows and "up to 60" in rows and "--max-frames" in rows
    assert "data/Pong/2/replay_logs" in run and "--data" in run
    assert skipped("--max-frames 60 --checkpoints 1 2 25 49 50") == [run]
    assert loaded("--data data/Pong/2/replay_logs").files[0].startswith("data/Pong/2/")
