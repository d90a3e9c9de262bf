"""Follows a page of the manual as a reader would."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from k3.cli.main import main

DOCS = Path(__file__).resolve().parents[1] / "docs"


def follow(page: str, smaller: Mapping[str, str]) -> None:
    """In the working folder, after replacing each pattern of `smaller` by something cheaper.

    A block that opens with a file's name, in a comment, is saved under it. Each line of any other
    `sh` block is run, and so is any other `python` block.
    """
    text = (DOCS / page).read_text("utf-8")
    for pattern, replacement in smaller.items():
        text, count = re.subn(pattern, replacement, text)
        assert count, f"{page} no longer has {pattern!r}"
    for language, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text):
        if name := re.match(r"# ([\w-]+\.\w+)\n", block):
            Path(name[1]).write_text(block)
        elif language == "sh":
            for line in block.splitlines():
                _run(*shlex.split(line, comments=True))
        elif language == "python":
            exec(compile(block, page, "exec"), {"__name__": "__main__"})
        else:
            assert language != "yaml", f"{page} has a recipe without a file's name"


def _run(program: str, *arguments: str) -> None:
    match program:
        case "k3":
            main(list(arguments))
        case "cd":
            os.chdir(*arguments)
        case _:
            executable = sys.executable if program == "python" else program
            subprocess.run([executable, *arguments], check=True)
