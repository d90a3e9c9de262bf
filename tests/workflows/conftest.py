"""Stand-ins for the stages, servers on loopback, and a Flyte backend in miniature."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tarfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from flyteidl.admin.launch_plan_pb2 import LaunchPlan
from flyteidl.admin.task_pb2 import TaskSpec
from flyteidl.admin.workflow_pb2 import WorkflowSpec
from flyteidl.core.dynamic_job_pb2 import DynamicJobSpec
from flyteidl.core.errors_pb2 import ContainerError, ErrorDocument
from flyteidl.core.literals_pb2 import Literal, LiteralCollection, LiteralMap

from k3.checkpoint.description import Description, Settings, Usage, write_description
from k3.config import load_recipe
from k3.local import LOOPBACK, NO_TELEMETRY
from k3.pipeline.graph import stages
from k3.pipeline.keys import KeyedStage
from k3.pipeline.models import find_run
from k3.records.source import Code
from k3.records.store import Store
from k3.workflows.import_checkpoint import import_checkpoint
from k3.workflows.lifecycle import lifecycle

BIN = Path(sys.executable).parent

# moto checks a write's condition and then writes. The lock makes that one step, as it is in S3.
S3_SERVER = """
import logging, sys, threading
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import run_simple
app, lock = create_backend_app("s3"), threading.Lock()
def serve(environ, respond):
    with lock:
        return app(environ, respond)
logging.getLogger("werkzeug").setLevel(logging.ERROR)
run_simple("127.0.0.1", int(sys.argv[1]), serve, threaded=True)
"""


@pytest.fixture(scope="session")
def shape():
    return Description(load_recipe("smoke").model, False, Settings(), Usage())


class Bench:
    """The real workflows, store and lineage, around stages that note what they were given."""

    def __init__(self, folder, mlflow_uri, shape):
        self.shape = shape
        self.store = Store(str(folder / "store"))
        self.site = json.dumps({"store": str(folder / "store"), "mlflow": mlflow_uri})
        self.text = folder / "corpus.txt"
        self.text.write_text("Call me Ishmael.")
        self.code = {}
        self.jobs = {}
        self.during = {}

    def change_site(self, **keys):
        self.site = json.dumps(json.loads(self.site) | keys)

    def stage(self, job, settings):
        self.jobs[job.name] = job
        self.during.get(job.name, lambda job: None)(job)
        parents = {role: (path / "made").read_text() for role, path in job.parents.items()}
        text = self.text.read_text() if job.name == "data" else settings
        code = self.code.get(job.name)
        (job.out / "made").write_text(str(hash(repr((job.name, text, parents, code)))))
        write_description(self.shape, job.out)
        return {"loss": float("nan")}

    def run(self, workflow=lifecycle, sets=(), **inputs):
        """The names of the stages that did work."""
        self.jobs = {}
        if workflow is not import_checkpoint:
            inputs |= {"recipe": "smoke", "sets": [f"data.text={self.text}", *sets]}
        workflow(site=self.site, **inputs)
        return list(self.jobs)

    @property
    def outcomes(self):
        return find_run(self.store).outcomes


@pytest.fixture
def bench(tmp_path, monkeypatch, mlflow_uri, shape):
    bench = Bench(tmp_path, mlflow_uri, shape)
    for module in (
        "base",
        *(stage.module for stage in stages(load_recipe("smoke")).values()),
    ):
        monkeypatch.setitem(
            sys.modules, f"k3.pipeline.stages.{module}", SimpleNamespace(run=bench.stage)
        )

    def code(step):
        return Code({}, bench.code.get(step.stage.name, ""))

    monkeypatch.setattr(KeyedStage, "code", code)
    return bench


def free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [free.getsockname()[1] for free in sockets]


@contextmanager
def serving(command, environment=None):
    """Runs a command that takes its port last."""
    [port] = free_ports(1)
    environment = os.environ | (environment or {})
    with subprocess.Popen([*command, str(port)], env=environment, process_group=0) as process:
        try:
            deadline = time.monotonic() + 180
            while True:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}", group=process.pid)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


KEY, SECRET = "k3-test-key", "k3-test-secret"


@contextmanager
def reaching(url):
    """The variables with which any client finds this S3 server, and no other."""
    variables = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    unread = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    forget_clients = fsspec.get_filesystem_class("s3").clear_instance_cache
    with pytest.MonkeyPatch.context() as env:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            env.delenv(name)
        for name, value in (variables | unread | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
            env.setenv(name, value)
        forget_clients()
        fsspec.filesystem("s3").mkdir("bucket")
        yield variables
        forget_clients()


@pytest.fixture(scope="session")
def s3():
    with serving([sys.executable, "-c", S3_SERVER]) as server, reaching(server.url) as variables:
        yield variables


@pytest.fixture
def s3_url(s3):
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    """A store that is in real use, where moto imitates Amazon's. `make test-real` installs it."""
    folder = tmp_path_factory.mktemp("seaweedfs")
    user = {"name": "k3", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    flags = [
        f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
    ]
    ports = zip([*flags, "s3.port.grpc"], free_ports(7), strict=True)
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=64"]
    command += ["-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"]
    command += [*(f"-{flag}={port}" for flag, port in ports), "-s3.port"]
    with serving(command) as server, reaching(server.url) as variables:
        yield variables


@pytest.fixture(scope="session")
def start_mlflow(tmp_path_factory):
    def start(*options):
        folder = tmp_path_factory.mktemp("mlflow-server")
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1"]
        command += ["--workers", "1", "--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
        command += ["--artifacts-destination", str(folder), "--uvicorn-opts", "--log-level warning"]
        quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        return serving([*command, *options, "--port"], quiet)

    return start


@pytest.fixture(scope="session")
def mlflow_server(start_mlflow):
    with start_mlflow() as server:
        yield server


def literal(value):
    if isinstance(value, list):
        return Literal(collection=LiteralCollection(literals=map(literal, value)))
    return Literal(scalar={"primitive": {"string_value": value}})


class Backend:
    """Knows only what `pyflyte package` wrote, and runs each node by its container's command."""

    PACKAGE = ("pyflyte", "--pkgs", "k3.workflows", "package", "--output", "k3.tgz")

    def __init__(self, site, folder):
        self.folder, self.attempts = folder, []
        self.watch = lambda node, process: None
        command = [BIN / self.PACKAGE[0], *self.PACKAGE[1:]]
        environment = os.environ | {"K3_SITE": site}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        with tarfile.open(folder / self.PACKAGE[-1]) as package:
            files = {member.name: package.extractfile(member).read() for member in package}

        def read(number, kind):
            return [kind.FromString(raw) for name, raw in files.items() if name.endswith(number)]

        self.tasks = {spec.template.id.name: spec.template for spec in read("_1.pb", TaskSpec)}
        self.workflows = {s.template.id.name: s.template for s in read("_2.pb", WorkflowSpec)}
        self.launch_plans = {plan.id.name: plan.spec for plan in read("_3.pb", LaunchPlan)}

    def launch(self, name, prefix, vault, **given):
        plan = self.launch_plans[name]
        inputs = {name: p.default for name, p in plan.default_inputs.parameters.items()}
        inputs |= {name: literal(value) for name, value in given.items()}
        workflow = self.workflows[plan.workflow_id.name]
        [result] = self.run_graph(workflow, self.tasks, inputs, prefix, vault).values()
        return result.scalar.primitive.string_value

    def run_alone(self, name, inputs, prefix, vault):
        literals = {name: literal(value) for name, value in inputs.items()}
        return self.run_task(self.tasks[name], LiteralMap(literals=literals), prefix, vault)

    def run_graph(self, graph, tasks, inputs, prefix, vault):
        """A workflow, or what a dynamic task laid out. Nodes that need not wait run together."""
        outputs = {}

        def resolve(binding):
            if binding.HasField("promise"):
                node, variable = binding.promise.node_id, binding.promise.var
                return (inputs if node not in outputs else outputs[node].result())[variable]
            if binding.HasField("collection"):
                items = map(resolve, binding.collection.bindings)
                return Literal(collection=LiteralCollection(literals=items))
            return Literal(scalar=binding.scalar)

        def run(node):
            literals = LiteralMap(literals={b.var: resolve(b.binding) for b in node.inputs})
            task = tasks[node.task_node.reference_id.name]
            return self.run_task(task, literals, f"{prefix}/{node.id}", vault)

        with ThreadPoolExecutor(len(graph.nodes)) as pool:
            for node in graph.nodes:
                outputs[node.id] = pool.submit(run, node)
        return {output.var: resolve(output.binding) for output in graph.outputs}

    def run_task(self, task, literals, prefix, vault):
        files, node = fsspec.filesystem("s3", use_listings_cache=False), prefix.rpartition("/")[2]
        files.pipe_file(f"{prefix}/inputs.pb", literals.SerializeToString())
        for attempt in range(task.metadata.retries.retries + 1):
            self.run_container(task, node, prefix, f"{prefix}/{attempt}", vault)
            if not files.exists(f"{prefix}/{attempt}/error.pb"):
                self.attempts.append((node, None))
                if files.exists(futures := f"{prefix}/{attempt}/futures.pb"):
                    job = DynamicJobSpec.FromString(files.cat_file(futures))
                    return self.run_graph(job, {t.id.name: t for t in job.tasks}, {}, prefix, vault)
                raw = files.cat_file(f"{prefix}/{attempt}/outputs.pb")
                return LiteralMap.FromString(raw).literals
            error = ErrorDocument.FromString(files.cat_file(f"{prefix}/{attempt}/error.pb")).error
            self.attempts.append((node, error.message))
            if error.kind != ContainerError.RECOVERABLE:
                break
        raise RuntimeError(error.message)

    def run_container(self, task, node, prefix, output, vault):
        command, pod, environment = self.pod(task, prefix, output, vault)
        with subprocess.Popen(command, cwd=pod, env=environment) as process:
            threading.Thread(target=self.watch, args=(node, process), daemon=True).start()
        assert process.returncode == 0

    def run_pytorch_job(self, name, inputs, prefix, network, meanwhile=""):
        """A pod for each replica, with the variables that Kubeflow's operator gives it.

        The first pod holds the rendezvous. To the script `meanwhile`, its group is `$first`.
        Returns the outputs or the error that Flyte would read. The pods print to `prefix/log`.
        """
        task, script = self.tasks[name], ""
        literals = {name: literal(value) for name, value in inputs.items()}
        (prefix / "inputs.pb").write_bytes(LiteralMap(literals=literals).SerializeToString())
        replicas = int(task.custom["workerReplicas"]["replicas"])
        for replica in range(replicas):
            command, pod, environment = self.pod(task, prefix, f"{prefix}/output", {})
            environment |= {"PET_NNODES": str(replicas), "PET_RDZV_ENDPOINT": "localhost:23456"}
            variables = [f"{name}={value}" for name, value in environment.items()]
            script += shlex.join(["setsid", "env", "-i", "-C", str(pod), *variables, *command])
            script += " >>log 2>&1 &\n"
            if not replica:
                listens = f"grep -qs :{23456:X} /proc/net/tcp /proc/net/tcp6"
                script += f"first=$!; until {listens}; do sleep 0.2; done\n"
        command = [*network, "sh", "-c", f"{script}{meanwhile}\nwait"]
        subprocess.run(command, cwd=prefix, check=True, timeout=900)
        if (error := prefix / "output/error.pb").exists():
            return ErrorDocument.FromString(error.read_bytes()).error
        return LiteralMap.FromString((prefix / "output/outputs.pb").read_bytes())

    def pod(self, task, prefix, output, vault):
        """The container's command, an empty folder, and the container's variables."""
        places = {
            "{{.input}}": f"{prefix}/inputs.pb",
            "{{.outputPrefix}}": output,
            "{{.rawOutputDataPrefix}}": f"{output}/raw",
            "{{.checkpointOutputPrefix}}": f"{output}/checkpoint",
            "{{.prevCheckpointPrefix}}": '""',
        }
        command = [places.get(word, word) for word in task.container.args]
        pod = self.folder / f"pod-{uuid.uuid4().hex[:8]}"
        pod.mkdir()
        environment = image_environment(pod)
        for part, value in {"PROJECT": "k3", "DOMAIN": "development", "ID": "test"}.items():
            environment[f"FLYTE_INTERNAL_EXECUTION_{part}"] = value
        environment |= {variable.key: variable.value for variable in task.container.env}
        environment |= {s.env_var: vault[s.group, s.key] for s in task.security_context.secrets}
        return command, pod, environment


def image_environment(pod):
    """What an image holds: the programs, and the kernels that were compiled for it."""
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    kept = {name: os.environ[name] for name in ("PYTHONPATH", "LANG") if name in os.environ}
    own = {"HOME": str(pod), "PATH": f"{BIN}:{os.environ['PATH']}", "XDG_CACHE_HOME": cache}
    return kept | own | NO_TELEMETRY | LOOPBACK


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    return lambda site: Backend(site, tmp_path_factory.mktemp("backend"))
