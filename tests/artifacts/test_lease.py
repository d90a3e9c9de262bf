import subprocess
import sys
import threading
import time

import pytest

from k3.artifacts.lease import lease
from k3.artifacts.volume import Volume

HOLDER = """
import sys
from k3.artifacts.lease import lease
from k3.artifacts.volume import Volume
with lease(Volume(sys.argv[1]), "key", print):
    print("held", flush=True)
    sys.stdin.read()
"""


def test_a_live_holder_keeps_others_waiting(url):
    events, waiting = [], threading.Event()

    def second():
        with lease(Volume(url), "key", waiting.set, beat=0.05):
            events.append("second")

    with lease(Volume(url), "key", pytest.fail, beat=0.05):
        thread = threading.Thread(target=second)
        thread.start()
        assert waiting.wait(10)
        time.sleep(0.5)
        events.append("first")
    thread.join(10)
    assert events == ["first", "second"]


def test_a_killed_holder_frees_a_local_key_at_once(tmp_path):
    command = [sys.executable, "-c", HOLDER, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with lease(Volume(str(tmp_path)), "key", holder.kill):
            assert holder.wait() == -9


def test_a_remote_lease_that_stopped_beating_is_taken_over(tmp_path):
    volume = Volume(f"memory://{tmp_path.name}")
    volume.write("leases/key", "dead 7")
    with lease(volume, "key", lambda: None, beat=0.01):
        assert b"dead" not in volume.read("leases/key")
    assert volume.read("leases/key") is None
