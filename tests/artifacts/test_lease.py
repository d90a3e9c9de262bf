import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from k3.records.storage import Storage, StoreFault
from k3.records.store import lease

HOLDER = """
import sys
from k3.records.store import lease
from k3.records.storage import Storage
with lease(Storage(sys.argv[1]), "key", print):
    print("held", flush=True)
    sys.stdin.read()
"""


def test_a_live_holder_keeps_others_waiting(url):
    events, waiting = [], threading.Event()

    def second():
        with lease(Storage(url), "key", waiting.set, beat=0.5):
            events.append("second")

    with lease(Storage(url), "key", pytest.fail, beat=0.5):
        thread = threading.Thread(target=second)
        thread.start()
        assert waiting.wait(10)
        time.sleep(3.5)  # Longer than the lease would last without its beats.
        events.append("first")
    thread.join(10)
    assert events == ["first", "second"]


def test_a_killed_holder_frees_a_local_key_at_once(tmp_path):
    command = [sys.executable, "-c", HOLDER, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with lease(Storage(str(tmp_path)), "key", holder.kill):
            assert holder.wait() == -9


def test_of_several_that_find_the_holder_dead_one_at_a_time_takes_over(tmp_path):
    volume, holders, most = Storage(f"memory://{tmp_path.name}"), [], []
    volume.write("leases/key/7", "3")

    def work(_):
        with lease(volume, "key", lambda: None, beat=0.3):
            holders.append(None)
            time.sleep(0.1)
            most.append(len(holders))
            holders.pop()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert most == [1, 1, 1]


def test_a_holder_that_stalled_learns_that_it_lost_the_lease(tmp_path):
    volume = Storage(f"memory://{tmp_path.name}")
    with lease(volume, "key", pytest.fail, beat=0.05) as check:
        check()
        assert volume.create("leases/key/2", "0") and not volume.create("leases/key/2", "0")
        time.sleep(0.05)
        with pytest.raises(StoreFault, match="another run took over"):
            check()
