"""A CUDA device without a GPU, to count what the host asks of one.

Its tensors say that they are on `cuda:0` and keep their values on the CPU, so PyTorch's own CUDA
autocast applies, and mixing devices is an error. Triton's interpreter runs the kernels. A graph
records its operations with the very tensors that they had, as a real one records addresses.
"""

import ctypes
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime import interpreter

aten = torch.ops.aten
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
H100 = SimpleNamespace(total_memory=80 * 2**30, multi_processor_count=132)
COPIES = (aten._to_copy.default, aten.copy_.default)
INDEXING = (aten.index.Tensor, aten.index_put_.default)
WAITS = (aten._local_scalar_dense.default, aten.nonzero.default, aten.bincount.default)


class OnGPU(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        with torch.inference_mode(values.is_inference()):
            self = torch.Tensor._make_wrapper_subclass(
                cls, values.shape, values.stride(), dtype=values.dtype, device=CUDA
            )
        self.host = values
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("the simulated GPU is gone")

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force):
        return self.cpu().numpy()


def on_host(tree):
    return tree_map_only(OnGPU, lambda x: x.host, tree)


class SimulatedGPU(TorchDispatchMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.counts = Counter()
        """Launches, syncs, uploads, blocking uploads, captures, and elements cast to bf16."""
        self._recording, self._pinned, self._inside = None, {}, False
        stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: self._ask("syncs"))
        cuda = {
            "_lazy_init": lambda: None,
            "is_available": lambda: True,
            "is_bf16_supported": lambda **_: True,
            "get_device_properties": lambda _: H100,
            "current_stream": lambda _: stream,
            "Stream": lambda _: stream,
            "stream": lambda _: nullcontext(),
            "CUDAGraph": lambda: Graph(self),
            "graph": self._capture,
        }
        for name, function in cuda.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: self._pin(x))
        monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)

        run, dot = interpreter.InterpretedFunction.run, interpreter.InterpreterBuilder.create_dot

        def launch(kernel, *arguments, **options):
            strays = [x for x in tree_leaves(arguments) if type(x) is torch.Tensor]
            assert not strays, f"{kernel.fn.__name__} was given a tensor on the CPU"
            arguments = on_host(arguments)
            self._launch(lambda: run(kernel, *arguments, **options))

        def widened(x):
            """The interpreter holds bf16 as integers, and would multiply those."""
            if not x.dtype.is_bf16():
                return x
            values = (x.data.astype(np.uint32) << 16).view(np.float32)
            return interpreter.TensorHandle(values, interpreter.tl.float32)

        monkeypatch.setattr(interpreter.InterpretedFunction, "run", launch)
        monkeypatch.setattr(
            interpreter.InterpreterBuilder,
            "create_dot",
            lambda builder, a, b, *rest: dot(builder, widened(a), widened(b), *rest),
        )

    def _pin(self, x):
        pinned = x.clone()
        self._pinned[pinned.data_ptr()] = pinned
        return pinned

    def _ask(self, what):
        assert self._recording is None, f"a graph cannot record {what}"
        self.counts[what] += 1

    def _launch(self, work):
        if self._recording is not None:
            self._recording.append(work)
            return
        self.counts["launches"] += 1
        self._inside = True
        try:
            work()
        finally:
            self._inside = False

    @contextmanager
    def _capture(self, graph, pool, stream, capture_error_mode):
        self._ask("captures")
        self._recording = graph.works
        try:
            yield
        finally:
            self._recording = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        device = kwargs.get("device") or next((a for a in args if type(a) is torch.device), None)
        involved = any(x.is_cuda for x in tensors) or (device and device.type == "cuda")
        if self._inside or not involved:
            return func(*args, **kwargs)
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        from_host = [x for x in tensors if x.is_cpu and x.dim()]
        self._count_transfers(func, args, kwargs, from_host)
        target, to_host, copies_up = args[0], device == CPU, func in COPIES and bool(from_host)
        args, kwargs = on_host(args), on_host(kwargs) | ({"device": CPU} if device else {})
        if copies_up or to_host or func.is_view or "empty" in func.__name__ or func in WAITS:
            result = func(*args, **kwargs)
        elif func._schema.is_mutable:
            self._launch(lambda: func(*args, **kwargs))
        else:
            result = self._compute(func, args, kwargs)
        if func._schema.is_mutable:
            return target
        return result if to_host else tree_map_only(torch.Tensor, OnGPU, result)

    def _compute(self, func, args, kwargs):
        if kwargs.get("dtype") == torch.bfloat16 and func in COPIES:
            self.counts["cast"] += args[0].numel()
        if self._recording is None:
            self.counts["launches"] += 1
            return func(*args, **kwargs)
        # Nothing runs during a capture, so only the shapes are known.
        meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), args)
        shapes = func(*meta, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        result = tree_map_only(torch.Tensor, lambda x: torch.empty_like(x, device=CPU), shapes)

        def again():
            for old, new in zip(*map(tree_leaves, (result, func(*args, **kwargs))), strict=True):
                old.copy_(new)

        self._launch(again)
        return result

    def _count_transfers(self, func, args, kwargs, from_host):
        waits = not (
            kwargs.get("non_blocking") or (func is aten.copy_.default and args[2:] == (True,))
        )
        if from_host:
            assert func in COPIES + INDEXING, f"{func} was given tensors on two devices"
            self._ask("uploads")
            if waits or from_host[0].data_ptr() not in self._pinned:
                self._ask("blocking uploads")
        elif func in WAITS or (func in COPIES and kwargs.get("device") == CPU):
            self._ask("syncs" if waits else "downloads")


@contextmanager
def cuda_device_guard():
    """PyTorch's bindings select a tensor's device first. For CUDA they get the CPU's empty way."""
    library = ctypes.CDLL(Path(torch.__file__).parent / "lib/libc10.so")
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    before, guards[1] = guards[1], guards[0]
    try:
        yield
    finally:
        guards[1] = before


class Graph:
    def __init__(self, gpu):
        self.gpu, self.works = gpu, []

    def pool(self):
        return None

    def replay(self):
        self.gpu._launch(lambda: [work() for work in self.works])
