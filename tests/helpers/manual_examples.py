"""The pieces of code that docs/development.md has a reader paste into a script."""

import re
import textwrap

from short_runs import ROOT

MANUAL = (ROOT / "docs/development.md").read_text()
EXAMPLES = [textwrap.dedent(x) for x in re.findall(r"```python\n(.*?) *```", MANUAL, re.S)]
LAST_BRANCH = dict.fromkeys(["spr", "bbf"], '        raise ValueError(f"Agent.ssl')
LAST_BRANCH["sac"] = "        else:\n            raise Value"


def example(start, indent=0):
    (found,) = [text for text in EXAMPLES if text.startswith(start)]
    return textwrap.indent(found, " " * indent)
