"""One running vLLM, and the ranks that share it.

Each run of `tensor_parallel` ranks has an instance on its GPUs. The first of them starts it, in
processes of its own, and passes on the others' requests. vLLM's `external_launcher` would need
the same requests on every rank at every step, so one rank's tool call would stall them all.
"""

import os
import secrets
import socket
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from torch import Tensor

from k3.checkpoint import stream
from k3.errors import UserError
from k3.model.parallel.mesh import RankGroup

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.lora.request import LoRARequest
    from vllm.outputs import RequestOutput
    from vllm.sampling_params import SamplingParams

BUCKET_BYTES = 2**28

Call = tuple[str, tuple[Any, ...]]
"""A method of `_Frontend`, and its arguments."""


class Instance:
    """Each rank adds, steps and aborts its own requests as it likes. The rest they do together."""

    def __init__(self, arguments: "EngineArgs", world: RankGroup) -> None:
        """`world` is one process that has all the devices, or ranks that have one each."""
        from vllm.utils.network_utils import get_ip, get_open_port

        workers = arguments.tensor_parallel_size
        size = min(workers, world.size)
        self._world = world if size > 1 else RankGroup()
        self.rank = world.rank % size
        """This process's place among those that share the instance."""
        first = self._world.rank - self.rank
        self._members = slice(first, first + size)
        self._beside_workers = size == workers
        self._deferred: list[Call] = []
        self._frontend: _Frontend | None = None
        self._leader: Connection | None = None
        self._headless: Any = None

        if arguments.nnodes > 1:
            machines = dict(self._gather((socket.gethostname(), get_ip())))
            if len(machines) > 1 and any(ip_address(ip).is_loopback for ip in machines.values()):
                raise UserError(
                    "this vLLM spans machines, and would listen on loopback; "
                    "set VLLM_HOST_IP on each node to that node's own address"
                )
            address = self._gather((get_ip(), get_open_port()))[0]
            arguments.master_addr, arguments.master_port = address
            arguments.node_rank = self.rank * arguments.nnodes // size
            # Under torchrun, vLLM's first worker would wait for the agent to open that port.
            os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        if self.rank == 0:
            self._frontend = _Frontend(arguments)
        elif self.rank % (size // arguments.nnodes) == 0:
            from vllm.v1.executor.multiproc_executor import MultiprocExecutor

            config = arguments.create_engine_config(headless=True)
            self._headless = MultiprocExecutor(config, monitor_workers=False)
        if size > 1:
            door = self._frontend.listen(get_ip(), size - 1) if self._frontend else None
            address, key = self._gather(door)[0]
            self._leader = None if self._frontend else _undelayed(Client(address, authkey=key))

    def add(self, ticket: int, prompt: Any, parameters: "SamplingParams") -> None:
        """Where ranks take turns, it goes along with the next call: each turn waits for a pass."""
        self._deferred.append(("add", (self.rank, ticket, prompt, parameters)))
        if self._world.size == 1:
            self._call("wake")

    def step(self) -> list[tuple[int, "RequestOutput"]]:
        """What vLLM has written for this rank, by ticket. One of its requests must be open."""
        outputs: list[tuple[int, RequestOutput]] = self._call("step", self.rank)
        return outputs

    def abort(self, tickets: Sequence[int]) -> None:
        self._call("abort", self.rank, tickets)

    def wake(self) -> None:
        self._call("wake")

    def sleep(self, *, keep_weights: bool = True) -> None:
        self._together("sleep", 1 if keep_weights else 2)

    def load(self, tensors: Iterable[tuple[str, Tensor]], *, draft: bool = False) -> None:
        """Every rank brings the same tensors."""
        torch.cuda.empty_cache()
        self._together("wake")
        self._lead("rpc", "start_draft_weight_update" if draft else "start_weight_update")
        for bucket in stream.buckets(tensors, BUCKET_BYTES):
            self._send(dict(bucket))
        self._lead("rpc", "finish_weight_update")
        self._together("forget")

    def load_adapters(self, folder: Path) -> None:
        """From PEFT's files, in the first rank's folder."""
        torch.cuda.empty_cache()
        self._together("wake")
        self._lead("adapt", folder)
        self._together("forget")

    def close(self) -> None:
        self._world.wait()
        if self._leader:
            self._leader.close()
        self._lead("shutdown")
        self._world.wait()
        if self._headless:
            self._headless.shutdown()

    def _send(self, bucket: dict[str, Tensor]) -> None:
        if self._beside_workers and all(tensor.is_cuda for tensor in bucket.values()):
            torch.cuda.synchronize()
            handles = self._gather({"handles": bytes(ForkingPickler.dumps(list(bucket.items())))})
            self._lead("rpc", "update_weights", handles)
            self._world.wait()
        elif self._frontend:
            # Copies, since safetensors takes no two views of one tensor.
            layout = torch.contiguous_format
            own = {n: t.to("cpu", copy=True, memory_format=layout) for n, t in bucket.items()}
            self._lead("rpc", "update_weights", {"stored": safetensors.torch.save(own)})

    def _gather(self, value: Any) -> list[Any]:
        return self._world.gather(value)[self._members]

    def _together(self, method: str, *arguments: Any) -> None:
        self._world.wait()
        self._lead(method, *arguments)
        self._world.wait()

    def _lead(self, method: str, *arguments: Any) -> None:
        if self._frontend:
            self._frontend.run([(method, arguments)])

    def _call(self, method: str, *arguments: Any) -> Any:
        calls, self._deferred = [*self._deferred, (method, arguments)], []
        if self._frontend:
            return self._frontend.run(calls)
        assert self._leader
        self._leader.send(calls)
        if isinstance(result := self._leader.recv(), Exception):
            raise result
        return result


class _Frontend:
    """vLLM's `LLMEngine`, at which the ranks take turns. It decodes on between their calls."""

    def __init__(self, arguments: "EngineArgs") -> None:
        from vllm.v1.engine.llm_engine import LLMEngine

        self._llm: LLMEngine = LLMEngine.from_engine_args(arguments)
        self._turn = threading.Lock()
        self._unread: dict[int, list[tuple[int, RequestOutput]]] = defaultdict(list)
        self._adapters: LoRARequest | None = None
        self._asleep = False

    def run(self, calls: Sequence[Call]) -> Any:
        """The last one's result."""
        with self._turn:
            return [getattr(self, method)(*arguments) for method, arguments in calls][-1]

    def listen(self, host: str, ranks: int) -> tuple[Any, bytes]:
        """The address and the key with which so many ranks may connect."""
        key = secrets.token_bytes()
        listener = Listener((host, 0), backlog=ranks, authkey=key)

        def admit() -> None:
            with listener:
                admitted = 0
                while admitted < ranks:
                    # A caller without the key, such as a health check, must not shut the ranks out.
                    with suppress(AuthenticationError, EOFError, ConnectionError):
                        line = _undelayed(listener.accept())
                        threading.Thread(target=self._answer, args=(line,), daemon=True).start()
                        admitted += 1

        address = listener.address
        threading.Thread(target=admit, daemon=True).start()
        return address, key

    def _answer(self, line: Connection) -> None:
        with line, suppress(EOFError, ConnectionError):
            while calls := line.recv():
                try:
                    result = self.run(calls)
                except Exception as error:
                    result = RuntimeError(f"vLLM failed: {error!r}")
                line.send(result)

    def add(self, rank: int, ticket: int, prompt: Any, parameters: "SamplingParams") -> None:
        self._llm.add_request(f"{rank}.{ticket}", prompt, parameters, lora_request=self._adapters)

    def step(self, rank: int) -> list[tuple[int, "RequestOutput"]]:
        output: RequestOutput
        for output in () if self._unread[rank] else self._llm.step():
            owner, ticket = map(int, output.request_id.split("."))
            self._unread[owner].append((ticket, output))
        return self._unread.pop(rank)

    def abort(self, rank: int, tickets: Sequence[int]) -> None:
        self._llm.abort_request([f"{rank}.{ticket}" for ticket in tickets])
        self._unread[rank] = [entry for entry in self._unread[rank] if entry[0] not in tickets]

    def sleep(self, level: int) -> None:
        if not self._asleep:
            self._llm.sleep(level=level)
            self._asleep = True

    def wake(self) -> None:
        if self._asleep:
            self._llm.wake_up()
            self._asleep = False

    def rpc(self, method: str, *arguments: Any) -> None:
        self._llm.collective_rpc(method, args=arguments)

    def adapt(self, folder: Path) -> None:
        from vllm.lora.request import LoRARequest

        number = 1
        if self._adapters:
            self._llm.remove_lora(self._adapters.lora_int_id)
            number += self._adapters.lora_int_id
        self._adapters = LoRARequest(f"k3-{number}", number, str(folder))
        self._llm.add_lora(self._adapters)

    def forget(self) -> None:
        self._llm.reset_encoder_cache()
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept cached prefixes of the old weights")

    def shutdown(self) -> None:
        self._llm.engine_core.shutdown(timeout=60)


def _undelayed(line: Any) -> Connection:
    """Nagle's algorithm would hold back the body of a long message for 40 ms."""
    with socket.socket(fileno=os.dup(line.fileno())) as same:
        same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection: Connection = line
    return connection
