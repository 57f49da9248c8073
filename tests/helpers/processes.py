"""Runs a script as a user does: copied alone into an empty folder, in a process of its own."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from short_runs import ROOT


def start(script, flags):
    folder = Path(f"only {Path(script).name}")
    folder.mkdir(exist_ok=True)
    copy = shutil.copy(ROOT / f"{script}.py", folder)
    env = {k: v for k, v in os.environ.items() if k not in ("MUJOCO_GL", "PYOPENGL_PLATFORM")}
    command = [sys.executable, copy, *shlex.split(flags)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env
    )


def run(script, flags):
    process = start(script, flags)
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0 and "Traceback" not in err and "Warning" not in err, err
    return out
