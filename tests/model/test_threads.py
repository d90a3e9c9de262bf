import json
import os
import subprocess
import sys

import pytest

from k3.model.threads import is_busy

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)

# For each state of the machine: the processor time that waiting takes, and a sum's last bits.
WAITS = """
import json, os, time, torch
from k3.config.compute import Compute
from k3.model import device, threads
busy, x = False, torch.randn(2**17)
threads.is_busy = lambda count: time.sleep(0.1) or busy
device.prepare(Compute(threads=2))
x.sum()
quiet = len(os.listdir("/proc/self/task"))
for busy in (False, True, False):
    while len(os.listdir("/proc/self/task")) != quiet + busy * (os.cpu_count() + 1):
        time.sleep(0.05)
    waiting = 0
    for _ in range(10):
        total, started = x.sum().item(), time.process_time() - time.thread_time()
        time.sleep(0.1)
        waiting += time.process_time() - time.thread_time() - started
    print(json.dumps([waiting, total]))
"""


def test_threads_spin_only_while_the_machine_is_idle_and_compute_the_same():
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_"))}
    done = subprocess.run(
        [sys.executable, "-c", WAITS], env=plain, stdout=subprocess.PIPE, check=True, timeout=600
    )
    (idle, busy, idle_again), totals = zip(*map(json.loads, done.stdout.splitlines()), strict=True)
    assert 2 * busy < min(idle, idle_again)
    assert len(set(totals)) == 1


def test_a_process_that_takes_a_thread_s_core_makes_the_machine_busy():
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as rival:
        try:
            assert any(is_busy(threads=len(os.sched_getaffinity(0))) for _ in range(20))
        finally:
            rival.kill()
