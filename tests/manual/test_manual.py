"""Each command that the manual shows still works: a script's is run, at a tiny size."""

import functools
import importlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import toys
import tyro
from short_runs import ROOT, SCRIPTS, SHORT, SMALL_VIT, probe, results, train

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]}
NAMES = {script.__name__: name for name, script in SCRIPTS.items()}


def shell_blocks(page):
    return re.findall(r"```bash\n(.*?)```", page, re.S)


# Each script's page opens with a command that is run here just as it is written.
QUICK = {name: shell_blocks(PAGES[f"{name}.md"])[0] for name in NAMES}
(QUICK["pipeline"],) = (x for x in shell_blocks(PAGES["README.md"]) if "runs/quick" in x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.gl] if "dmc" in x else []) for x in QUICK]
)
def test_a_quick_command_as_it_is_written(name, monkeypatch):
    for path in *ROOT.glob("*.py"), ROOT / "extras":
        Path(path.name).symlink_to(path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    done = subprocess.run(["bash", "-ec", QUICK[name]], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "COLLAPSED" not in done.stdout
    finished = [results(path.parent)["script"] for path in Path("runs").rglob("results.json")]
    assert sorted(finished) == sorted(re.findall(r"(\w+)\.py", QUICK[name]))


def commands():
    """Each file that follows `python` in a block of shell commands, with its flags."""
    found = set()
    for page in PAGES.values():
        for block in set(shell_blocks(page)) - set(QUICK.values()):
            for file, flags in re.findall(
                r"python (\S+)\.py([^&#>\n]*)", block.replace("\\\n", "")
            ):
                found.add((file, shlex.join(shlex.split(flags))))
    return sorted(found)


@pytest.fixture
def users_files(toy_world):
    for game in "Breakout", "MsPacman":
        toys.write_data(Path("data", game), 1, **toys.moving_block(60))
    weights = probe.make_encoder("der", None)[0].state_dict()
    for file in (
        "runs/tov/encoder.pt",
        "runs/small/tov_vicreg_pretrain/dino/default/seed1/encoder.pt",
        "runs/der/model.pt",
        "final_encoder.pth",
    ):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        torch.save(weights, file)
    torch.save({"teacher": weights}, "state_dicts.pth")


@pytest.mark.slow
@pytest.mark.parametrize(("file", "flags"), [x for x in commands() if Path(x[0]).name in NAMES])
def test_a_scripts_command(file, flags, users_files):
    assert (ROOT / f"{file}.py").exists()
    name = NAMES[Path(file).name]
    tiny = SHORT[name].replace("--encoder der", "").replace("--env-id Pong", "")
    tiny += " --no-compile --run-dir run"
    if "--capture-video" in flags:  # the toys have no screen to film
        tiny += " --no-capture-video"
    if "--save-replay" in flags:
        tiny += " --save-replay new --collect-steps 5"
    if "--ssl dino" in flags:
        tiny += f" {SMALL_VIT} --max-frames 6 --batch-size 2 --epochs 1"
    if name == "bbf":
        tiny += " --replay-ratio 2"
    assert train(name, f"{flags} {tiny}").steps > 0
    assert results()["script"] == Path(file).name


@pytest.mark.parametrize(("file", "flags"), [x for x in commands() if "benchmark/" in x[0]])
def test_a_tools_command_is_understood(file, flags):
    tool = importlib.import_module(Path(file).name)
    if hasattr(tool, "Args"):
        _, others = tyro.cli(tool.Args, args=shlex.split(flags), return_unknown_args=True)
        if file in ("benchmark/sweep", "benchmark/check_graphs"):  # these pass them to a script
            fields = {x for script in SCRIPTS.values() for x in script.Args.__dataclass_fields__}
            others = {re.sub("^--(no-)?", "", x) for x in others if x.startswith("--")}
            others = {x.replace("-", "_") for x in others} - fields
        assert not others
    else:
        tyro.cli(functools.wraps(tool.main)(lambda *_, **__: None), args=shlex.split(flags))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_and_named_file_exists():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "benchmark/README.md"]:
        text = page.read_text()
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to #{anchor}"
        for file in re.findall(r"`((?:tests|benchmark|extras)/[\w/.]+)", text):
            assert (ROOT / file).exists(), f"{page.name} names {file}"
