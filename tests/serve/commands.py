"""`k3 serve` as a user starts it."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil


@contextmanager
def command(*arguments):
    line = [sys.executable, "-c", "from k3.cli.main import main; main()", "serve"]
    line += [*map(str, arguments), "--port", "0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(filter(None, (re.search(r"(http://\S+)/v1", s) for s in process.stdout)))[1]
            yield psutil.Process(process.pid), url
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
