"""Copies one script's shared definitions into the others, which must have the same text.

python benchmark/copy_shared.py spr_ssl_atari.py

A definition is shared if another script has one of the same name at its top level, unless OWN
lists it. A new definition, or a new import, has to be pasted once by hand.
"""

import ast
from pathlib import Path

import tyro

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = (
    "spr_ssl_atari.py",
    "sac_spr_dmc.py",
    "rainbow_vit_atari.py",
    "tov_vicreg_pretrain.py",
    "linear_probe.py",
    "extras/bbf_ssl_atari.py",
)
# Each script has its own version of these. Any other deliberate difference gets another name.
OWN = {"Args", "Agent", "main", "STACK", "Variant", "VARIANTS"}
OWN |= {"Batch", "ReplayBuffer", "Dataset", "QNetwork", "check_args", "NOISE_SIGMA"}
OWN |= {"FREE_FLAGS", "diagnose", "measure_gradients"}
# One script has its own version of each of these.
OWN |= {"rainbow_vit_atari.Game"}  # --restart-on-life-loss
OWN |= {"bbf_ssl_atari.start_game", "bbf_ssl_atari.evaluate"}  # a lost life clears the stack
# Pretraining's VICReg has no mask, and follows Listing 1 and not the numbered equations.
OWN |= {f"tov_vicreg_pretrain.{x}_term" for x in ("invariance", "variance", "covariance")}
OWN |= {"tov_vicreg_pretrain.TARGET_STD", "tov_vicreg_pretrain.VARIANCE_EPS"}


def places(source: str) -> dict[str, slice]:
    """The lines of each top-level function, class and constant, in the order of the file."""
    found = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min(part.lineno for part in [node, *node.decorator_list])
            found[node.name] = slice(first - 1, node.end_lineno)
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = slice(node.lineno - 1, node.end_lineno)
    return found


def shared(script: Path) -> dict[str, list[str]]:
    """The text of each definition that the script may not have its own version of."""
    source = script.read_text()
    lines = source.splitlines(keepends=True)
    return {
        name: lines[place]
        for name, place in places(source).items()
        if not {name, f"{script.stem}.{name}"} & OWN
    }


def main(script: tyro.conf.Positional[Path]) -> None:
    """Copies a script's shared definitions into the other five, and names those that change.

    Args:
        script: the one that you have edited
    """
    originals = shared(script)
    for other in (ROOT / name for name in SCRIPTS):
        copies = shared(other)
        source = other.read_text()
        lines = source.splitlines(keepends=True)
        for name, place in reversed(places(source).items()):  # so that earlier places hold
            if name in originals and name in copies and copies[name] != originals[name]:
                lines[place] = originals[name]
                print(f"{other.name}: {name}")
        other.write_text("".join(lines))


if __name__ == "__main__":
    tyro.cli(main)
