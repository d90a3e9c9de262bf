"""The guards, tried on files and listeners that the tests make."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import k3
from k3.config.sandbox import SandboxConfig
from k3.errors import UserError
from k3.sandbox import Limits, open_sandbox, require_isolation
from k3.sandbox.bubblewrap import Bubblewrap
from k3.sandbox.process import PACKAGES, PYTHON

MB = 2**20


@pytest.fixture
def isolated():
    try:
        require_isolation(SandboxConfig(), "this test")
    except UserError as error:
        pytest.skip(str(error))
    return lambda files=None, **limits: open_sandbox(SandboxConfig(), files, Limits(**limits))


@pytest.fixture(params=["bubblewrap", "unisolated"])
def either(request):
    if request.param == "bubblewrap":
        return request.getfixturevalue("isolated")
    config = SandboxConfig(backend="unisolated")
    return lambda files=None, **limits: open_sandbox(config, files, Limits(**limits))


def test_a_program_gets_its_files_and_input_and_none_of_the_callers_variables(either, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    program = (
        "import os, sys; print(os.listdir(), 'SECRET' in os.environ, 'é', len(sys.stdin.read()));"
        "print('oh', file=sys.stderr); sys.exit(3)"
    )
    for argv in (["python", "-c", program], ["python", "-S", "-c", program]):
        execution = either({"a.txt": "a"}).run(argv, "x" * MB)
        assert execution.report() == f"['a.txt'] False é {MB}\noh\n[exit status 3]"


@pytest.mark.parametrize(
    ("source", "limits", "exceeded"),
    [
        ("while True: pass", {"cpu_seconds": 0.1}, "time"),
        ("import time; time.sleep(600)", {"wall_seconds": 0.2}, "time"),
        ("while True: print('x' * 999)", {"output_bytes": 5000}, "output"),
        ("for n in 'abc': open(n, 'w').truncate(2**19)", {"disk_bytes": MB}, "disk"),
        ("import os\nfor _ in range(600): os.mkdir('d'); os.chdir('d')", {}, "disk"),
    ],
)
def test_a_runaway_is_stopped_and_the_files_survive(either, source, limits, exceeded):
    sandbox = either({"kept": "1"}, **limits)
    execution = sandbox.python(source)
    assert (execution.exceeded, execution.succeeded) == (exceeded, False)
    assert len(execution.stdout) <= sandbox.limits.output_bytes
    assert sandbox.files == {"kept": b"1"}


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not limit a process's memory")
def test_one_process_cannot_pass_the_memory_limit(either):
    sandbox = either(memory_bytes=128 * MB)
    assert sandbox.python("bytearray(2**24)").succeeded
    assert b"MemoryError" in sandbox.python("bytearray(2**28)").stderr


@pytest.mark.parametrize(
    "source",
    [
        "os.fork(); os.fork(); held = b'x' * 24 * 2**20",
        "held = mmap.mmap(-1, 2**27); [held.write(b'x' * 2**20) for _ in range(96)]",
    ],
)
def test_memory_is_counted_over_processes_and_shared_pages(isolated, source):
    execution = isolated(memory_bytes=64 * MB).python(
        f"import mmap, os, time; {source}; time.sleep(50)"
    )
    assert execution.exceeded == "memory"


def test_processor_time_is_counted_over_processes(isolated):
    source = "import os, time\nif os.fork(): time.sleep(50)\nwhile time.process_time() < 5: pass"
    started = time.monotonic()
    assert isolated(cpu_seconds=0.2).python(source).exceeded == "time"
    assert time.monotonic() - started < 50


FORKS = """
import os, time
count = 1
try:
    while count < 20:
        if not os.fork():
            time.sleep(50)
            os._exit(0)
        count += 1
finally:
    print(count)
"""


def test_processes_are_limited_for_root_too(isolated):
    assert isolated(processes=5).python(FORKS).stdout == b"5\n"
    assert isolated().shell("id -u").stdout != b"0\n"


def test_the_scratch_disk_is_limited(isolated):
    script = "cd /tmp; for n in a b c; do head -c 500000 /dev/zero > $n || exit 9; done"
    assert isolated(disk_bytes=MB).shell(script).status == 9


def test_a_listener_of_the_host_is_out_of_reach(isolated):
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"import socket; socket.create_connection({server.getsockname()}, 30)"
        assert open_sandbox(SandboxConfig(backend="unisolated")).python(source).succeeded
        assert b"ConnectionRefusedError" in isolated().python(source).stderr


def test_the_hosts_files_and_k3_itself_are_out_of_sight(isolated, tmp_path):
    (secret := tmp_path / "secret").write_text("hidden test")
    sandbox = isolated()
    for path in (secret, Path(k3.__file__)):
        assert b"No such file" in sandbox.run(["cat", str(path)]).stderr
    assert b"ModuleNotFoundError" in sandbox.python("import k3.envs").stderr


def test_k3_is_hidden_inside_a_folder_that_is_shown(isolated, checkout):
    sandbox = open_sandbox(SandboxConfig(show=[str(checkout)]))
    assert sandbox.shell(f"cd {checkout}; ls Makefile; ls k3").report() == "Makefile"


def test_a_site_shows_a_folder_read_only_and_hides_part_of_it(isolated, tmp_path):
    (tmp_path / "answers").mkdir()
    (tmp_path / "answers" / "key").write_text("42")
    (tmp_path / "data").write_text("shown")
    tmp_path.chmod(0o777)
    config = SandboxConfig(show=[str(tmp_path)], hide=[str(tmp_path / "answers")])
    execution = open_sandbox(config).shell(f"cd {tmp_path}; cat data; ls answers; touch new")
    assert execution.stdout == b"shown"
    assert b"Read-only" in execution.stderr


def test_only_plain_files_come_out_whatever_their_mode(either, tmp_path):
    (secret := tmp_path / "secret").write_text("hidden test")
    sandbox = either()
    sandbox.shell(
        f"ln -s {secret} link; ln -s {tmp_path} folder; mkfifo pipe; mkdir d empty; printf 1 > d/f;"
        "chmod 000 d/f d ."
    )
    assert sandbox.files == {"d/f": b"1", "empty/": b""}
    assert sandbox.shell("cd empty").succeeded


def test_no_process_outlives_its_command(either):
    assert either().shell("sleep 600 & echo started").stdout == b"started\n"


def test_a_program_cannot_make_its_sandbox_fail(isolated):
    """Or it could have a lost episode masked."""
    source = """
import os, resource, signal
assert os.getppid() == 1
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL):
    os.kill(1, number)
for attempt in (
    lambda: open("/proc/1/mem", "rb"),
    lambda: os.listdir("/proc/1/fd"),
    lambda: resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0)),
    lambda: os.memfd_create("uncounted"),
):
    try:
        attempt()
    except OSError:
        print("refused")
"""
    assert isolated().python(source).report() == "\n".join(["refused"] * 4)


@pytest.mark.parametrize("argv", [["no-such-program"], ["echo", "\0"], ["echo", "x" * 2**22]])
def test_a_command_that_cannot_start_is_the_models_fault(either, argv):
    assert either().run(argv).status == 127


def test_the_guards_hold_for_a_user_who_is_not_root(isolated, checkout):
    if os.getuid():
        pytest.skip("every other test has run as such a user")
    source = (
        "from k3.config.sandbox import SandboxConfig; from k3.sandbox import Limits, open_sandbox;"
        "sandbox = open_sandbox(SandboxConfig(), limits=Limits(processes=5));"
        f"print(sandbox.python({FORKS!r}).stdout, sandbox.shell('id -u; ls /proc/1/fd').report())"
    )
    # Python may lie in root's home, so the user gets a view of the machine in which it is open.
    view = [*Bubblewrap().view, "--dir", checkout.parent, "--ro-bind", checkout, checkout]
    view += ["--chdir", checkout]
    view += ["--bind", "/proc", "/proc", "--dev", "/dev", "--perms", "1777", "--dir", "/tmp"]
    user = ["setpriv", "--reuid=4321", "--regid=4321", "--clear-groups", "--inh-caps=-all"]
    command = ["bwrap", *view, *user, PYTHON, "-c", source]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(PACKAGES)}
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert done.stdout.startswith("b'5\\n' 4321\n"), done.stderr
    assert "Permission denied" in done.stdout
