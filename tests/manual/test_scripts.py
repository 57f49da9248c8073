"""The scripts as text: copies stay identical, nothing is unused, and each lists its own needs."""

import ast
import dataclasses
import re
import shutil
import sys
import tomllib
from pathlib import Path

import analyze
import copy_shared
import pytest
import report
import sweep
import tyro
from short_runs import ROOT, SCRIPTS

SOURCES = {name: Path(script.__file__).read_text() for name, script in SCRIPTS.items()}
PACKAGES = {"PIL": "pillow", "ale_py": "ale-py", "mujoco": "dm_control", "OpenGL": "dm_control"}


def test_definitions_of_the_same_name_are_the_same_text():
    first = {}
    for script in SCRIPTS.values():
        for name, text in copy_shared.shared(Path(script.__file__)).items():
            origin, original = first.setdefault(name, (script.__name__, text))
            assert text == original, f"{name} differs in {origin} and {script.__name__}"
    assert {"Run", "Graphed", "ViT", "barlow_loss", "MAX_FRAMES"} < first.keys()


def test_one_command_copies_an_edit_into_the_others(monkeypatch):
    Path("extras").mkdir()
    for name in copy_shared.SCRIPTS:
        shutil.copy(ROOT / name, name)
    edits = {
        "class Graphed:\n": "class Graphed:  # in all\n    pass\n",
        "\nFORMAT = 1 ": "\nFORMAT = 2 ",
        "def barlow_loss(z_a": "@cache\ndef barlow_loss(z_1",
    }

    def edited(source):
        for old, new in edits.items():
            source = source.replace(old, new)
        return source

    Path("sac_spr_dmc.py").write_text(edited(SOURCES["sac"]).replace("STACK = 3", "STACK = 9"))
    monkeypatch.setattr(copy_shared, "ROOT", Path())
    copy_shared.main(Path("sac_spr_dmc.py"))
    for name in SCRIPTS.keys() - {"sac"}:
        copy = Path(SCRIPTS[name].__file__).relative_to(ROOT)
        assert copy.read_text() == edited(SOURCES[name]) != SOURCES[name]


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_definition_and_flag_is_used(name):
    nodes = list(ast.walk(ast.parse(SOURCES[name])))
    read = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Load)]
    used = {n.id for n in read if isinstance(n, ast.Name)}
    assert copy_shared.places(SOURCES[name]).keys() <= used
    flags = {field.name for field in dataclasses.fields(SCRIPTS[name].Args)}
    assert flags <= {n.attr for n in read if isinstance(n, ast.Attribute)}


@pytest.mark.parametrize("module", [*SCRIPTS.values(), analyze, report, sweep])
def test_help_shows_no_empty_default(module, capsys):
    with pytest.raises(SystemExit):
        tyro.cli(module.Args, args=["--help"])
    shown = re.sub(r"[\s│]", "", capsys.readouterr().out)
    assert "--help" in shown and "(default:)" not in shown


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_header_lists_what_the_script_imports(name):
    header = re.match(r"# /// script\n(.*?)# ///", SOURCES[name], re.S)[1]
    listed = tomllib.loads(re.sub(r"(?m)^# ?", "", header))["dependencies"]
    required = [line.split(";")[0] for line in (ROOT / "requirements.txt").read_text().splitlines()]
    assert set(listed) <= set(required)
    modules = set(re.findall(r"(?m)^ *(?:import|from) (\w+)[\w.]*(?: |$)", SOURCES[name]))
    needed = {PACKAGES.get(module, module) for module in modules - sys.stdlib_module_names}
    needed -= {"wandb"}  # optional
    assert needed | {"tensorboard"} <= {re.split("[<>]", package)[0] for package in listed}
