"""Runs a guide's Python and shell blocks in order, in the working directory, as a reader would.

Usage: python tests/follow_guide.py PAGE
It imports nothing of recombo's, so any installation can be tried with it.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

BLOCK = re.compile(r"(<!-- Not run: [^\n]*-->\n)?```(python|sh)\n(.*?)```", re.S)


def run_shell(script):
    """A `cd` in the script also applies to the blocks that follow."""
    with tempfile.NamedTemporaryFile("r") as folder:
        subprocess.run(["sh", "-ec", f'{script}pwd > "$0"', folder.name], check=True)
        os.chdir(folder.read().rstrip("\n"))


def follow(page):
    variables = {}
    for is_skipped, language, code in BLOCK.findall(page.read_text()):
        if is_skipped:
            continue
        if language == "python":
            exec(code, variables)
            sys.stdout.flush()
        else:
            run_shell(code)


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
