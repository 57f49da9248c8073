"""Other people's score files as the report reads them, and the three formats that it writes."""

import csv
import gzip
import io
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import report
from made_up_runs import row, write_run
from reporting import games as report_games
from reporting import inputs as report_inputs
from reporting import statistics as report_statistics
from short_runs import sac

SCORES = {"Boxing": [6.1, 12.1], "Alien": [1032.5, 900]}
PER_RUN = """\
,seed,game,GameScoreAverage,GameScoreNormalized
0,1,boxing,6.1,0.5
1,2,boxing,12.1,1.0
2,1,alien,1032.5,0.12
3,2,alien,900,0.1
"""
GERMAN = PER_RUN.replace(",", ";").replace(".", ",")


def read(name, contents):
    Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    methods, _ = report_inputs.read_paths([Path(name)])
    return {method.name: method.scores for method in methods}


@pytest.mark.parametrize(
    "contents",
    [
        PER_RUN,
        PER_RUN.encode("utf-8-sig"),
        PER_RUN.replace("\n", "\r\n"),
        PER_RUN.replace(",", "\t").encode("utf-16"),
        PER_RUN.replace(",", ";"),
        PER_RUN.replace(",", ", "),
        PER_RUN.replace("\n2,", "\n,,,,\n\n2,") + ",,,,\n",
        PER_RUN.replace("1032.5", '"1,032.5"'),
        "Our scores, by game\n\n" + PER_RUN,
        PER_RUN.replace("2,boxing", "2,Boxing "),
        GERMAN,
        ("Größe der Läufe;;;;\n;;;;\n" + GERMAN.replace("1032", "1.032")).encode("cp1252"),
        "Env ID,Final score\nALE/Boxing-v5,6.1\nALE/Boxing-v5,12.1\nalien,1032.5\nalien,9e2\n",
        "task,seed,step,return\nBoxing,1,99,6.1\nBoxing,2,98,12.1\nAlien,1,99,1032.5\nAlien,2,99,900",
        "game,run 1,run 2,Average score\nBoxing,6.1,12.1,9.1\nAlien,1032.5,900,966.25\n",
        "game,run 1,run 1 (std),run 2,run 2 (std),\nBoxing,6.1,2,12.1,4,\nAlien,1032.5,1,900,1,\n",
        PER_RUN.replace("\n2,", "\n0,").replace("\n3,", "\n1,"),  # two tables joined
        PER_RUN.replace("\n2,", "\n7,").replace("\n3,", "\n1,"),  # with gaps, as in BBF's file
        PER_RUN.replace("\n2,", "\n19,").replace("\n3,", "\n29,"),  # and a filtered one
        "index,game,score\n0,Boxing,6.1\n1,Boxing,12.1\n2,Alien,1032.5\n3,Alien,900\n",
        "game,seed 1,seed 1 std,seed 2,seed 2 std\nBoxing,6.1,2,12.1,4\nAlien,1032.5,1,900,1\n",
        "game,run1_score,run1_minutes,run2_score\nBoxing,6.1,240,12.1\nAlien,1032.5,230,900\n",
        "game,seed,hour,score\nBoxing,1,1.5,6.1\nBoxing,2,1.7,12.1\nAlien,1,2,1032.5\nAlien,2,3,900",
        "Game,Seed 1,Seed 2,Seed 3\natari_boxing,6.1,12.1,\natari_alien,1032.5,,900\n",
        '"","game","seed.1","seed.2","seed.3","sd"\n'  # as R writes it
        '"1","Boxing",6.1,12.1,NA,NA\n"2","Alien",NA,1032.5,900,93.7\n',
        "game,seed 1,seed 2,std\nBoxing,6.1,12.1,#DIV/0!\nAlien,1032.5,900,93.7\n",
        "game,seed,score,remarks,comment\nBoxing,1,6.1,rerun,\nBoxing,2,12.1,,\n"
        "Alien,1,1032.5,,slow node\nAlien,2,900,,\n",
        "game,run 1,run 2,n_timesteps,eval_timesteps,time\n"
        "Boxing,6.1,12.1,100k,600123,5m\nAlien,1032.5,900,100k,598001,2h\n",
    ],
)
def test_a_csv_however_it_is_saved(contents):
    assert read("theirs.csv", contents) == {"theirs": SCORES}


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("x.json", '{"Alien": [], "Pong": [3, 11]}'),
        ("x.csv", "game,seed 1,seed 2\nAlien,,\nPong,3,11\n"),
    ],
)
def test_a_game_with_no_score_gets_a_note(name, contents, printed):
    Path(name).write_text(contents)
    out = printed(name)
    assert row(out, "Pong") == ["7.0 ± 5.7"] and "x has no run of Alien." in out


def test_a_line_above_the_header_is_shown_as_not_read(capsys):
    assert read("x.csv", "PPO, 10M steps, 2 seeds\ngame,seed,score\nPong,1,20\nPong,2,21\n")
    assert "'10M steps', '2 seeds'] is above the header" in capsys.readouterr().err


def test_three_decimals_between_commas():
    contents = "game,seed,score\nBoxing,1,12.333\nFreeway,1,0\n"
    assert read("x.csv", contents) == {"x": {"Boxing": [12.333], "Freeway": [0]}}


@pytest.mark.gl
def test_the_tasks_are_those_of_the_suite():
    sac.load_task("cartpole-swingup").physics.free()  # which picks the GL library, once for all
    from dm_control import suite

    assert sorted(report_games.TASKS) == sorted(map("-".join, suite.ALL_TASKS))
    assert [report_games.game_of(task) for task in report_games.TASKS] == report_games.TASKS


def test_a_column_of_methods():
    contents = "agent,game,seed,score\na,Pong,1,3\nb,Pong,1,4\n"
    assert read("all.csv", contents) == {"a": {"Pong": [3]}, "b": {"Pong": [4]}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_file(encoding, printed, small_intervals):
    scores = {"ms_pacman": [307.3, 6951.6], "ALE/Pong-v5": [14.6, 14.6], "Adventure": 5}
    Path("Theirs.json").write_text(json.dumps(scores), encoding)
    out = printed("Theirs.json")
    assert row(out, "Theirs")[0] == "0.750 [0.500, 1.000]"
    assert "Adventure: cannot be normalised" in out


@pytest.mark.parametrize(
    ("usual", "spellings"),
    [
        ("UpNDown", ["atari_up_n_down", "upndown", "Up and Down", "UpNDownNoFrameskip-v4"]),
        ("BeamRider", ["beamrider", "Beam Rider", "atari_beam_rider"]),
        ("ball_in_cup-catch", ["cup_catch", "dmc_cup_catch", "Cup Catch", "ball-in-cup-catch"]),
        ("finger-turn_hard", ["dmc_finger_turn_hard", "Finger Turn Hard", "FingerTurnHard"]),
        ("hopper-hop", ["Dmc-visual-hopper-hop", "hopper_hop", "dm_control/hopper-hop-v0"]),
    ],
)
def test_spellings(usual, spellings):
    assert {report_games.game_of(text) for text in [usual, *spellings]} == {usual}


def test_tasks_outside_the_six(printed):
    Path("x.json").write_text('{"hopper-hop": [100, 100], "quadruped_walk": [300, 300]}')
    assert row(printed("x.json"), "x")[0].startswith("0.200")


def test_a_task_of_another_suite_is_shown_and_not_aggregated(printed):
    Path("x.json").write_text('{"cheetah_run": [300], "walker_walk": [500], "reach_duplo": [10]}')
    assert row(printed("x.json", "--games", "dmc100k"), "x")[0] == "0.400"
    out = printed("x.json")
    assert row(out, "x")[0] == "0.400" and "reach_duplo: cannot be normalised" in out


@pytest.mark.parametrize(("kind", "flags"), [("atari", {}), ("dmc", {"action_repeat": 2})])
def test_a_users_own_environment_is_compared_and_not_aggregated(kind, flags, printed):
    for seed, score in enumerate([1, 5]):
        write_run("ours", "Pointing", seed, score, kind, **flags)
    Path("theirs.csv").write_text("game,seed,steps,score\nPointing,1,100k,2\nPointing,2,100k,9\n")
    out = printed("runs", "theirs.csv")
    assert row(out, "Pointing") == ["3.0 ± 2.8", "5.5 ± 4.9"]
    assert row(out, "ours over theirs") == ["0.250"]
    assert "IQM" not in out and "Pointing: cannot be normalised" in out


def test_a_file_without_a_budget_is_marked_and_not_ranked(printed):
    Path("long.json").write_text('{"Pong": [21]}')
    out = printed("long.json", "--published", "spr-3:SPR", "spr-3:Barlow")
    assert "| Game | long (budget unknown) |" in out
    assert "| Pong | 21.0 | **-5.4** | -6.7 |" in out
    assert "**" not in re.search(r"(?m)^\| long \(budget.*", out)[0]
    assert "unknown" not in printed("long.json")


def test_games_beyond_the_papers(printed):
    Path("x.json").write_text('{"Boxing": [12.1], "Enduro": [172.1], "Tennis": [-19.15]}')
    assert row(printed("x.json"), "x")[0] == "0.500"  # the mean of 1, 0.2 and 0.3
    assert len(report_games.RANDOM_AND_HUMAN) == 57


@pytest.mark.parametrize(
    ("game", "column", "budget", "table", "warning"),
    [
        ("cheetah_run", "frame", "500000", "spr-4:SPR", "x: 500,000 steps; SPR (paper): 100,000"),
        ("cheetah_run", "frame", '"100,000"', "spr-4:SPR", None),
        ("Pong", "frames", "400k", "spr-3:SPR", None),
        ("Pong", "frames", "100000", "spr-3:SPR", "x: 25,000 steps"),
        ("Pong", "Steps (k)", "99", "spr-3:SPR", None),
        ("Pong", "env_steps", "0.100M", "spr-3:SPR", None),
        ("Pong", "Frames (M)", "0.400", "spr-3:SPR", None),
        ("Pong", "budget", "400k frames", "spr-3:SPR", None),
        ("Pong", "n_timesteps", "10M", "spr-3:SPR", "x: 10,000,000 steps; SPR (paper): 100,000"),
        ("Pong", "steps", "0", "spr-3:SPR", "x: 0 steps"),
        ("Pong", "num_frames", "200M", "spr-3:SPR", "x: 50,000,000 steps"),
        ("Pong", "total_timesteps", "1e6", "spr-3:SPR", "x: 1,000,000 steps"),
    ],
)
def test_a_budget_is_held_against_the_papers(game, column, budget, table, warning, printed):
    Path("x.csv").write_text(f"task,seed,{column},score\n{game},1,{budget},9\n")
    out = printed("x.csv", "--published", table)
    assert ("not comparable" in out) == bool(warning)
    assert (warning or "") in out


def test_methods_of_other_budgets_or_protocols_are_not_ranked_without_a_word(capsys):
    Path("x.csv").write_text("agent,game,steps,score\nA,Pong,100000,9\nB,Pong,500000,19\n")
    write_run("plain", "Pong", 1, 0)
    write_run("ours", "Pong", 1, 0)
    sticky = Path("runs/001/results.json")
    protocol = {"protocol": {"sticky_actions": 0.25}}
    sticky.write_text(json.dumps(json.loads(sticky.read_text()) | protocol))
    for path, said in {
        "x.csv": "budget differs (A: 100,000 steps; B: 500,000 steps)",
        "runs": "protocol's sticky_actions differs (plain: 0.0; ours: 0.25)",
    }.items():
        report.main([path, "--format", "latex"])
        assert [said in text for text in capsys.readouterr()] == [True, True]


def test_the_chance_of_improvement_builds_no_pairs():
    x, y = np.arange(2000.0), np.arange(1000.0, 3000.0)
    tracemalloc.start()
    chance = report_statistics.improvement(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert chance == 1000 * 1000 / 2 / 2000**2  # half of the overlap's pairs, ties as halves
    assert peak < 2000**2


CURVES = [{"task": "atari_boxing", "seed": 0, "xs": [1, 2], "ys": [0, 6.1]}]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "step,reward,seed\n0,0,1\n9,200,1\n", "no column names the game or task"),
        ("a.csv", "Game,Score,,\nPong,1,2,0\nAlien,3,1,2\n", "its column 3, which has no name"),
        ("a.csv", ",,game,score\nSPR,0,Pong,1\nBBF,0,Pong,9\n", "column 1, which has no name"),
        ("a.csv", ",game,score\n0,Pong,1\n0,Pong,9\n", "column 1, which has no name"),
        ("a.csv", "index,game,score\nSPR,Pong,1\nBBF,Pong,9\n", "its column 'index' holds SPR"),
        ("a.csv", "index,game,seed,score\n500,Pong,1,1\n900,Pong,2,9\n", "its column 'index'"),
        ("a.csv", "game,time,score\nPong,10,1\nPong,50,9\n", "'time' varies within a game"),
        ("a.csv", "game,hours,score\nPong,1,1\nPong,2,9\n", "'hours' varies within a game"),
        ("a.csv", "game,seed,notes,score\nPong,1,SPR,1\nPong,2,BBF,9\n", "'notes' varies"),
        ("a.csv", "game,seed 1,seed 1.1\nPong,1,9\n", r"its column 'seed 1\.1'"),
        ("a.csv", "game,seed_0_500,seed_0_900\nPong,1,9\n", "its column 'seed_0_500'"),
        ("a.csv", "game,seed 1 reward,Seed 1 score\nPong,1,9\n", "name a run twice"),
        ("a.csv", "game,trial,seed,score\nPong,0,0,1\n", "'trial' and 'seed' name the seed"),
        ("a.csv", "game,steps,frames,score\nPong,1,4,9\n", "'steps' and 'frames' name the budget"),
        ("a.csv", ",,game,seed,score\n1,0,Pong,1,1\n1,1,Pong,2,2\n2,0,Pong,3,9\n", "column 1,"),
        ("a.csv", ",game,seed,score\n100000,Pong,1,1\n500000,Pong,2,9\n", "column 1, which has"),
        ("a.csv", "game,seed,time,score\nPong,1,10M,20\nPong,2,10M,21\n", "'time' holds 10M"),
        ("a.csv", "game,score,notes\nPong,20,at 500000 steps\n", "its column 'notes'"),
        ("a.csv", "game,seed,eval_timesteps,score\nPong,1,9,1\nPong,2,99,9\n", "'eval_timesteps'"),
        ("a.csv", "game,return,length\nPong,-21,800\nPong,3,2500\n", "only each run's final row"),
        ("a.csv", "SPR,,,BBF,\ngame,seed 1,seed 2,seed 3,seed 4\nPong,1,2,3,4\n", "second header"),
        ("a.csv", "game,seed 1\n100k steps,\nPong,3\n10M steps,\nAlien,700\n", "'10M steps'"),
        ("a.csv", "task,score\nwalker-walk,600\nWalker mean,400\n", "is called 'Walker mean'"),
        ("a.json", '{"cheetah_run_100k": [3], "cheetah_run_500k": [6]}', "'cheetah_run_100k'"),
        ("a.json", '{"cheetah_run": [300], "cheetah_run_std": [20]}', "called 'cheetah_run_std'"),
        ("a.json", '{"Pong": [-20, 4], "epoch": [1, 2]}', "is called 'epoch'"),
        ("a.csv", "game;score\nPrivateEye;15.100\nPrivateEye;14.020\n", "decimals or thousands"),
        ("a.csv", "game,scores\nAlien,780 820 910\n", "is not a number"),
        ("a.csv", 'game,scores\nAlien,"780,820,910"\n', "is not a number"),
        ("a.csv", "env,score\nPongNoFrameskip-v4,1\nALE/Pong-v5,9\n", "names Pong twice"),
        ("a.csv", "game,seed,budget,score\nPong,0,4k frames,1\nPong,1,4k steps,9", "one unit"),
        ("a.csv", "game,score,normalized\nPong,3,False\nPong,0.6,True\n", "column 'normalized'"),
        ("a.json", '{"Pong": [1, 9], "steps": [10, 50]}', "is called 'steps'"),
        ("a.csv", "game,run,score\nPong,SPR,1\nPong,BBF,9\n", "its column 'run' holds SPR"),
        ("a.csv", "game,run 1,run 1 (best)\nPong,1,9\n", r"its column 'run 1 \(best\)'"),
        ("a.csv", "game,score,seed 2\nPong,1,9\n", "its column 'score'"),
        ("a.csv", "game,epoch,score\nPong,7,9\n", "its column 'epoch'.*header such as method,game"),
        ("a.csv", "game,score\nPong,1\ngame,score\nPong,9\n", "'score' is not a number"),
        ("a.csv", "task,seed,frame,reward\nPong,1,0,0\nPong,1,9,5\n", "learning curves"),
        ("a.csv", "game,env_steps,score\nPong,0,0\nPong,9,5\n", "learning curves"),
        ("a.csv", "game,Step (k),score\nPong,0,0\nPong,9,5\n", "learning curves"),
        ("a.csv", "game,10000,50000\nPong,0,5\n", "its column '10000'"),
        ("a.csv", "game,seed,step,score\nPong,1,100,0\nPong,2,10,5\n", "keep one budget"),
        ("a.csv", "game,seed,steps,score\nPong,1,100k,0\nPong,2,0.5M,5\n", "100,000 to 500,000"),
        (
            "a.csv",
            "game,seed,budget,score\nPong,1,100000.0,0\nPong,2,5e5,5\n",
            "100,000 to 500,000",
        ),
        ("a.csv", "game,seed,steps,score\nPong,1,short,0\n", "'short' is not a number of steps"),
        ("a.csv", ",SPR,,Ours,\ngame,seed 1,seed 2,seed 3,seed 4\nPong,1,2,3,4\n", "second header"),
        ("a.csv", "game,seed 1,seed 1\nPong,1,2\n", "name a run twice"),
        ("a.csv", "game,seed 1,seed 2,s3\nPong,1,2,3\n", "its column 's3'"),
        ("a.csv", "game,run_id,ssl,score\nPong,1,byol,1\nPong,2,barlow,2\n", "its column 'ssl'"),
        ("a.csv", "game,seed,lr,score\nPong,1,0.1,1\nPong,2,0.2,2\n", "its column 'lr'"),
        ("a.csv", "game,state,score\nPong,finished,1\nAlien,crashed,0\n", "its column 'state'"),
        ("a.csv", "step,reward,seed\n100000,3,1\n100000,4,2\n", "no column names the game or task"),
        ("a.csv", '#{"t_start": 1, "env_id": "Pong"}\nr,l,t\n4,7,3\n6,7,6\n', "no column names"),
        (
            "a.csv",
            "task,seed,score\ndmc-visual-hopper-hop,1,3\ndmc-state-hopper-hop,2,4\n",
            "twice",
        ),
        (
            "a.csv",
            "game,config,score\nPong,SPR,0\nPong,BBF,5\n",
            "its column 'config' holds SPR, BBF",
        ),
        ("a.csv", "game,seed,score\nPong,1,0\nPong,mean,0\n", "'seed' holds 1, mean"),
        ("a.csv", "agent,game,score\nSPR,Pong,0\n,Alien,5\n", "names no agent"),
        # mtime=0: these bytes are the test's name, on which parallel workers must agree.
        ("a.json.gz", gzip.compress(b"{}", mtime=0)[:10] + b"\xff" * 20, "decompressing"),
        ("a.json.gz", gzip.compress(json.dumps(CURVES).encode(), mtime=0), "a list of records"),
        ("a.json", '{"Pong": [[0, 1], [2, 3]]}', "for 'Pong', .* not a list of finite numbers"),
        (
            "a.json",
            '[{"game": "Pong", "HNS": 1}]',
            "records with the keys game, HNS. The report wants",
        ),
        ("a.csv", "game,seed,HNS\nPong,1,0.5\n", "none of game, seed, HNS is a raw score"),
        ("a.csv", "game,score,eval_return\nPong,1,2\n", "'score' and 'eval_return' name the score"),
        ("a.csv", "Game,Random,Human,Ours\nPong,-20.7,14.6,3\n", "its column 'Ours'"),
        ("a.csv", "seed,Pong,Alien\n1,2,3\n", "no column names the game or task"),
        ("a.json", '{"Pong": [1], "Pong": [2]}', "names Pong twice"),
        ("a.json", '{"Pong": [1], "pong": [2]}', "names Pong twice"),
        ("a.csv", "game,seed,score\nPong,1,3\nPong,1,4\n", "names Pong 1 twice"),
        ("a.csv", "game,run 1,run 2\nPong,1,3\nPong,1,4\n", "names Pong twice"),
        ("a.json", '{"cheetah-run": [9], "Mean": [9]}', "is called 'Mean'"),
        ("a.csv", "game,score\nPong,3\nMedian HNS,4\n", "is called 'Median HNS'"),
        ("a.json", '{"cheetah-run": [9], "Pong": [9]}', "split the file"),
        ("a.csv", 'game;score\nAlien;"1,032"\nKrull;900\n', "decimals or thousands"),
        ("a.csv", "game;score\nAlien;1.032\nKrull;900\n", "decimals or thousands"),
        ("a.csv", "game,score\nPong,3.5\nAlien,n/a\n", "'n/a' is not a number"),
        ("a.csv", "game,score\nPong,3.5\nAlien,\n", "'' is not a number"),
        ("a.csv", "game,score\nPong,3\nAlien,4,5\nKrull,6\n", "more cells than the header"),
        ("a.csv", "game,seed,score\n", "no scores"),
        ("a.csv", "", ""),
        ("a.xlsx", b"PK", "not plain CSV or JSON"),
        ("a.json", '{"Pong": [1,', "not JSON"),
        ("a.json", "[1]", r"it holds \[1\]"),
        ("a.json", '{"Pong": [NaN]}', "finite"),
        ("a.json", '{"Pong": ["1,5"]}', "finite"),
        ("a.json", '{"format": 2}', "newer"),
        ("a.json", "{}", "names no game or task"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(name, contents, message):
    with pytest.raises(SystemExit, match=f"cannot read {name}.*{message}"):
        read(name, contents)


@pytest.mark.parametrize(
    ("scores", "warns"),
    [
        ({"Alien": [0.5], "Krull": [2.5]}, True),
        ({"Alien": [50], "Krull": [250], "Pong": [90]}, True),
        ({"cheetah-run": [0.4]}, True),
        ({"Pong": [0.5], "Boxing": [3.0], "Freeway": [0.8]}, True),
        ({"Alien": [210], "Freeway": [0], "Pong": [-21]}, False),
        ({"Freeway": [0]}, False),
    ],
)
def test_scores_that_look_normalised(scores, warns, capsys):
    Path("x.json").write_text(json.dumps(scores))
    report.main(["x.json"])
    assert ["looks normalised" in text for text in capsys.readouterr()] == [warns, warns]


def test_a_folder_of_files_with_one_stem(printed):
    Path("scores/old").mkdir(parents=True)
    Path("scores/ours.csv").write_text(PER_RUN)
    Path("scores/old/ours.json").write_text('{"Boxing": [0.1]}')
    Path("scores/rest.v2.json").write_text('{"Boxing": [12.1]}')
    Path("scores/results.json").write_text('{"Boxing": [3]}')
    Path("scores/._ours.csv").write_bytes(b"\0\5")
    Path("scores/.ipynb_checkpoints").mkdir()
    Path("scores/.ipynb_checkpoints/ours-checkpoint.csv").write_text(PER_RUN)
    out = printed("scores")
    assert (
        "| Game | ours (scores/ours.csv) | rest.v2 | results | ours (scores/old/ours.json) |" in out
    )
    assert row(out, "Boxing") == ["9.1 ± 4.2", "12.1", "3.0", "0.1"]


def test_games_picks_the_26(printed):
    games = report_games.RANDOM_AND_HUMAN | {"Adventure": [0, 9]}
    Path("x.json").write_text(json.dumps({game: human for game, (_, human) in games.items()}))
    assert "the 57 games that all" in printed("x.json")
    out = printed("x.json", "--games", "atari100k")
    assert "the 26 games that all" in out and "Zaxxon" not in out
    assert "there is no run of Kaboom" in printed("x.json", "--games", "pong,kaboom")
    with pytest.raises(SystemExit, match="the nearest is atari100k"):
        printed("x.json", "--games", "atari10k")


# --- What it writes ---

ODD = r"=SUM(A1) *a_b* & 5% [x|y] \z--"


@pytest.fixture
def two_methods():
    for seed in 0, 1:
        for name, pong, boxing in ("a,tau=1", -3, 20), ("b", 15, 20):
            write_run(name, "Pong", seed, pong + 2 * seed)
            write_run(name, "Boxing", seed, boxing)
    return ["runs", "--labels", f"b={ODD}", "a,tau=1=Ours"]


def test_markdown(two_methods, printed, small_intervals):
    out = printed(*two_methods)
    assert r"| Game | =SUM(A1) \*a_b\* \& 5% \[x\|y] \\z-- | Ours |" in out
    assert "| Pong | **16.0** ± 1.4 | -2.0 ± 1.4 |" in out
    assert "| Boxing | 20.0 ± 0.0 | 20.0 ± 0.0 |" in out
    assert re.search(r"\| \*\*0\.000\*\* \[0.000, 0.000\] \| \*\*2\*\* \|\n\| Ours .* \| 1 \|", out)


def test_csv(two_methods, printed):
    rows = list(csv.reader(io.StringIO(printed(*two_methods, "--format", "csv"))))
    assert ["Game", f"'{ODD}", f"'{ODD} std", "Ours", "Ours std", "Best in"] in rows
    assert ["Pong", "16.0", "1.4", "-2.0", "1.4", f"'{ODD}"] in rows
    assert not [cell for cells in rows for cell in cells if re.match(r"[=+@]|-\D", cell)]


def test_latex(two_methods, printed):
    out = printed(*two_methods, "--format", "latex")
    escaped = r"=SUM(A1) {*}a\_b{*} \& 5\% {[}x\textbar{}y{]} \textbackslash{}z-{}-"
    assert rf"Game & {escaped} & Ours \\ \midrule" in out
    assert r"Pong & $\mathbf{16.0}$ {\scriptsize $\pm 1.4$} & $-2.0$ {\scriptsize" in out
    assert all(line.startswith("% ") for line in out.splitlines() if "a_b" in line)
    assert out.count(r"\begin{tabular}") == out.count(r"\end{tabular}}") == 3
    assert out.count(r"\resizebox{\ifdim\width>\linewidth") == 3  # or a wide one leaves the page


def test_latex_names_the_symbols_that_pdflatex_cannot_read(two_methods, printed):
    out = printed("runs", "--format", "latex", "--labels", "b=Δε≤1\N{MINUS SIGN}λ é")
    assert r"Game & $\Delta$$\epsilon$$\le$1$-$$\lambda$ é & " in out


@pytest.mark.parametrize(
    ("label", "message"), [("c=C", "the names are"), ("a,tau=1=b", "two methods")]
)
def test_bad_labels(label, message, two_methods, printed):
    with pytest.raises(SystemExit, match=message):
        printed("runs", "--labels", label)
