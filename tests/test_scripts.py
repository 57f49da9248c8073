"""The scripts as text: copies stay identical, nothing is unused, and each lists its own needs."""

import ast
import dataclasses
import re
import sys
import tomllib
from pathlib import Path

import pytest
from short_runs import ROOT, SCRIPTS
from test_released_interface import RELEASES

SOURCES = {name: Path(script.__file__).read_text() for name, script in SCRIPTS.items()}
# Each script has its own version of these. Any other deliberate difference gets another name.
OWN = {"Args", "Agent", "main", "STACK", "Variant", "VARIANTS"}
OWN |= {"Batch", "ReplayBuffer", "Dataset", "QNetwork", "check_args", "NOISE_SIGMA"}
OWN |= {"start_game", "record_video"}  # BBF alone clears an evaluation's stack at a lost life
PACKAGES = {"PIL": "pillow", "ale_py": "ale-py", "mujoco": "dm_control", "OpenGL": "dm_control"}


def definitions(source):
    lines, found = source.splitlines(), {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min(part.lineno for part in [node, *node.decorator_list])
            found[node.name] = "\n".join(lines[first - 1 : node.end_lineno])
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = "\n".join(
                lines[node.lineno - 1 : node.end_lineno]
            )
    return found


def test_definitions_of_the_same_name_are_the_same_text():
    first = {}
    for script, source in SOURCES.items():
        for name, text in definitions(source).items():
            origin, original = first.setdefault(name, (script, text))
            assert name in OWN or text == original, f"{name} differs in {origin} and {script}"
    assert {"Run", "Graphed", "ViT", "barlow_loss", "MAX_FRAMES"} < first.keys()


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_definition_and_flag_is_used(name):
    """A released name needs no caller, but then it stands in the last section."""
    nodes = list(ast.walk(ast.parse(SOURCES[name])))
    read = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Load)]
    used = {n.id for n in read if isinstance(n, ast.Name)}
    live, _, kept = map(
        definitions,
        SOURCES[name].partition("# --- Unused here, and kept for programs that import them ---"),
    )
    assert live.keys() <= used
    module = SCRIPTS[name].__name__
    assert kept.keys() <= {n for names in RELEASES.values() for n in names.get(module, {})}
    flags = {field.name for field in dataclasses.fields(SCRIPTS[name].Args)}
    assert flags <= {n.attr for n in read if isinstance(n, ast.Attribute)}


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
