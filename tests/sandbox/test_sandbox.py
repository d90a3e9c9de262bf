import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from k3.config.sandbox import SandboxConfig
from k3.errors import InfrastructureError, UserError
from k3.sandbox import Execution, Limits, SandboxError, choice, open_sandbox, process

PLAIN = SandboxConfig(backend="unisolated")
SERVICE = """
from k3.sandbox import Execution

class Service:
    def __init__(self, failures):
        self.failures = failures

    def execute(self, command):
        self.failures -= 1
        if self.failures >= 0:
            raise ConnectionResetError("the service is down")
        return Execution(0, " ".join(command.argv).encode(), files={**command.files, "new": b"1"})
"""


@pytest.fixture
def service(tmp_path, monkeypatch):
    (tmp_path / "container_service.py").write_text(SERVICE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(choice, "FIRST_WAIT", 0)
    return lambda **options: SandboxConfig(backend="container_service:Service", options=options)


@pytest.fixture
def unchosen():
    choice._choose.cache_clear()
    yield
    choice._choose.cache_clear()


def test_a_snapshot_is_json_and_resumes_in_another_sandbox():
    sandbox = open_sandbox(PLAIN, {"run.sh": "#!/bin/sh\ncat d/n"}, Limits(cpu_seconds=7))
    sandbox.shell(r"mkdir d; printf '\377\000' > d/n")
    saved = json.dumps(sandbox.snapshot())
    sandbox.shell("rm -r d")
    resumed = open_sandbox(PLAIN)
    resumed.restore(json.loads(saved))
    assert resumed.run(["./run.sh"]).stdout == b"\xff\0"
    assert resumed.limits.cpu_seconds == 7
    with pytest.raises(UserError, match="version 1, not 2"):
        resumed.restore({"version": 2})


def test_a_fork_leaves_its_parent_alone():
    sandbox = open_sandbox(PLAIN, {"a": "1"})
    fork = sandbox.fork()
    fork.write("b", "2")
    fork.shell("echo 3 >> a")
    assert (sandbox.files, fork.files) == ({"a": b"1"}, {"a": b"13\n", "b": b"2"})


@pytest.mark.parametrize(
    "path", ["", "/etc/x", "../x", "d/../../x", "x/", "a\0", "\ud800", "x" * 256, "d", "d/f/x"]
)
def test_a_path_that_no_file_can_have_is_refused(path):
    sandbox = open_sandbox(PLAIN, {"d/f": "1"})
    with pytest.raises(ValueError, match=r"path|Unicode|long|folder|inside"):
        sandbox.write(path, "x")
    assert sandbox.files == {"d/f": b"1"}


def test_a_report_keeps_both_ends_and_names_the_limit():
    execution = Execution(-9, b"a" * 50, b"z" * 50, "time")
    assert execution.report(8) == "aaaa\n[92 characters cut]\nzzzz\n[stopped at the limit on time]"


def test_a_service_plugs_in_and_its_failures_are_tried_again(service):
    sandbox = open_sandbox(service(failures=2), {"old": "0"})
    assert sandbox.shell("ls").stdout == b"sh -c ls"
    assert sandbox.files == {"old": b"0", "new": b"1"}


def test_a_lasting_failure_is_an_exception_and_loses_no_file(service):
    sandbox = open_sandbox(service(failures=3), {"old": "0"})
    with pytest.raises(InfrastructureError, match="the service is down"):
        sandbox.shell("ls")
    assert sandbox.files == {"old": b"0"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "no_such_module:Service"}, r"compute\.sandbox\.backend.*No module"),
        ({"backend": "json:JSONDecoder"}, "no method `execute`"),
        ({"backend": "json:JSONDecoder", "options": {"pool": 1}}, "pool"),
        ({"hide": ["/usr"]}, r"compute\.sandbox\.hide.*must be shown"),
        ({"show": ["/no/such/folder"]}, r"compute\.sandbox\.show.*/no/such/folder"),
    ],
)
def test_a_bad_setting_is_refused_with_its_key(settings, message):
    with pytest.raises(UserError, match=message):
        open_sandbox(SandboxConfig(**settings))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the obstacle is the system")
@pytest.mark.parametrize("obstacle", ["bwrap is not installed", "No permissions"])
def test_without_isolation_only_nanos_tasks_run(obstacle, unchosen, tmp_path, monkeypatch, caplog):
    if "install" not in obstacle:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {obstacle}' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=rf"{obstacle}.*compute\.sandbox\.backend"):
        open_sandbox(SandboxConfig())
    assert open_sandbox(SandboxConfig(), nano=True).python("print(1)").stdout == b"1\n"
    assert "not isolated" in caplog.text


def test_a_guest_that_does_not_answer_is_a_failure(monkeypatch):
    monkeypatch.setattr(process, "GUEST", (sys.executable, "-c", "import time; time.sleep(600)"))
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.1)
    config = SandboxConfig(backend="unisolated", retries=0)
    with pytest.raises(SandboxError, match="no answer"):
        open_sandbox(config, limits=Limits(wall_seconds=0.1)).shell("true")


@pytest.mark.parametrize("config", [SandboxConfig(), PLAIN])
def test_a_kept_guest_carries_nothing_from_one_command_to_the_next(config):
    def run(source):
        return open_sandbox(config, nano=True).run(["python", "-S", "-c", source]).report()

    look = "import os; print(os.listdir(), os.listdir(os.environ['TMPDIR']), hasattr(os, 'mark'))"
    # If Python is installed under /tmp, the way to it shows there.
    fresh = run(look)
    assert fresh.startswith("[] ") and fresh.endswith(" False") and "'a'" not in fresh
    for leave in ("open('a', 'w')", "open(os.environ['TMPDIR'] + '/a', 'w')", "os.mark = 1"):
        assert run(f"import os; {leave}") == ""
        assert run(look) == fresh
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, [f"print({n})" for n in range(30)])) == list(map(str, range(30)))


def test_importing_it_loads_no_heavy_library():
    source = "import sys, k3.sandbox; print({'torch', 'numpy', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", source]) == b"set()\n"
