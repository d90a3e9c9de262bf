"""What k3 adds to vLLM's own processes, through its plug-in points. Only vLLM imports this."""

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor.interface import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)


@dataclass
class Bucket(WeightTransferUpdateInfo):  # type: ignore[misc]
    stored: bytes = b""
    """Tensors from a host's memory, as safetensors."""
    handles: bytes = b""
    """Tensors that k3's rank on this worker's GPU holds, as pickled CUDA IPC handles."""


class BucketTransfer(WeightTransferEngine):  # type: ignore[misc]
    """Takes tensors under a checkpoint's names. vLLM cuts out this worker's part of each, and
    lays it out for its kernels, MXFP4's too, in the memory that its graphs captured."""

    init_info_cls, update_info_cls = WeightTransferInitInfo, Bucket

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """Buckets come with the calls, so there is nothing to connect."""

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, update_info: Bucket) -> None:
        if update_info.handles:
            # vLLM may keep a tensor until its layer is complete, and the rank frees it sooner.
            tensors = {name: lent.clone() for name, lent in pickle.loads(update_info.handles)}
        else:
            tensors = safetensors.torch.load(update_info.stored)
        # In order of their names, a layer's tensors are together.
        self.model.load_weights(sorted(tensors.items()))

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """It holds nothing."""


class Extension:
    """vLLM imports a worker's extension before it looks for the transfer, as registered below."""


WeightTransferEngineFactory.register_engine("k3", BucketTransfer)


class Normalizer(LogitsProcessor):  # type: ignore[misc]
    """Makes vLLM's processed logits the log-probabilities before top-k and top-p.

    Its own log-probabilities come before the temperature, or after the truncation. This shifts
    each row by T · logsumexp(logits / T), which changes no sample. Dividing by T then gives the
    log-softmax, and truncation leaves the tokens that it keeps as they are.
    """

    def __init__(self, vllm_config: Any, req_states: LogitsProcRequestState) -> None:
        self._staged = np.ones(req_states.max_num_reqs, np.float32)
        self._temperatures = torch.ones(len(self._staged), device=req_states.device)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        self._staged[req_idx] = sampling_params.temperature or 1.0
        return sampling_params.logprobs is not None

    def apply_staged_writes(self) -> None:
        self._temperatures.copy_(torch.tensor(self._staged), non_blocking=True)

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        temperatures = self._temperatures[ctx.expanded_idx_mapping, None]
        logits -= logits.amax(1, keepdim=True)
        return logits.sub_(temperatures * (logits / temperatures).logsumexp(1, keepdim=True))
