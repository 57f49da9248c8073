"""Lists what a module offers to other programs. To record a release, from its checkout:

python tests/interface.py > tests/released/COMMIT.json
"""

import argparse
import ast
import contextlib
import dataclasses
import importlib
import inspect
import json
import sys
import typing
from pathlib import Path
from unittest import mock


def parameters(function):
    """A function's parameters as they are written, such as `mask`, `*widths` or `eps=0.1`."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return [f"*, {each}" if each.kind == each.KEYWORD_ONLY else str(each) for each in bare]


def assigned(statements):
    """The names that some statements define or assign."""
    names = []
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.append(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    names.append(node.id)
    return names


def attributes(class_node):
    """The attributes that a class's methods set on self."""
    stores = [
        node
        for node in ast.walk(class_node)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    ]
    return sorted({node.attr for node in stores if ast.unparse(node.value) == "self"})


def choices(hint):
    """The values that a Literal, or an optional one, allows."""
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for part in typing.get_args(hint) for choice in choices(part)]


def command_line(module):
    """The flags of a tool in benchmark/, each with its default."""
    parsers = []

    def capture(parser, *_):
        parsers.append(parser)
        raise SystemExit

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", capture),
        contextlib.suppress(SystemExit),
    ):
        module.main([])
    flags = {}
    for action in parsers[0]._actions:
        for flag in action.option_strings or [action.dest]:
            flags[f"flag {flag}"] = f"nargs={action.nargs}, default={action.default!r}"
            for choice in action.choices or []:
                flags[f"flag {flag} {choice}"] = None
    return flags


def describe(module):
    """Maps each name to its parameters, a flag to its default, and anything else to None."""
    tree = ast.parse(Path(module.__file__).read_text())
    found = {}
    for name in assigned(tree.body):
        if not hasattr(module, name):  # the variable of a comprehension
            continue
        value = getattr(module, name)
        found[name] = parameters(value) if inspect.isfunction(value) else None
        if isinstance(value, dict) and name in ("VARIANTS", "TASKS", "CASES", "MODES", "SETS"):
            found |= {f"{name}[{key}]": None for key in value}

    for node in tree.body:
        if not isinstance(node, ast.ClassDef):
            continue
        cls = getattr(module, node.name)
        if not issubclass(cls, Exception):
            found[node.name] = parameters(cls)
        for member in assigned(node.body) + attributes(node):
            value = getattr(cls, member, None)
            is_method = inspect.isfunction(value)
            found[f"{node.name}.{member}"] = parameters(value) if is_method else None
        if dataclasses.is_dataclass(cls):
            for field, hint in typing.get_type_hints(cls).items():
                found |= {f"{node.name}.{field}={choice}": None for choice in choices(hint)}

    if hasattr(module, "argparse") and hasattr(module, "main"):
        found |= command_line(module)
    return found


if __name__ == "__main__":
    sys.path[:0] = [".", "benchmark", "extras"]
    files = sorted(
        [*Path().glob("*.py"), *Path().glob("benchmark/*.py"), *Path().glob("extras/*.py")]
    )
    modules = []
    for file in files:
        found = describe(importlib.import_module(file.stem))
        lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in found.items()]
        modules.append(f' "{file.stem}": {{\n' + ",\n".join(lines) + "\n }")
    print("{\n" + ",\n".join(modules) + "\n}")
