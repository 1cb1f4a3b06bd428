"""A local stand-in for a vLLM server and for the trainer's side of its weight transfer, after vLLM 0.36's source.

TRL's own client talks to it over HTTP. The weights travel through a queue in place of NCCL, so the server lives in the
first rank's process.
"""

import importlib
import json
import shutil
import sys
import threading
from collections import namedtuple
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from queue import SimpleQueue
from types import SimpleNamespace
from unittest import mock

import requests
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from trl import import_utils
from trl.generation import vllm_client, vllm_generation
from trl.trainer import distillation_trainer, grpo_trainer

from longshard.models import from_pretrained
from tests.support.hf_models import stored_weights

_WIRE = SimpleQueue()


class Server:
    """Serves a folder in bf16. Without `samples`, it does not run the model, and answers with the prompt's start."""

    def __init__(self, folder, samples=True):
        self.folder, self.samples, self.prompts, self.updates = folder, samples, [], []
        self.weights = {key: tensor.bfloat16() for key, tensor in stored_weights(folder).items()}
        self._model, self._generator = None, torch.Generator().manual_seed(0)

    def answer(self, path, body):
        if path.startswith("/server_info"):  # pydantic leaves `hf_config` out of this
            served = {"model": str(self.folder), "hf_overrides": {}, "hf_config_path": None, "quantization": None}
            served |= {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
            return {"vllm_config": {"model_config": served, "weight_transfer_config": {"backend": "nccl"}}}
        if path == "/update_weights":
            return self._update(body["update_info"])
        if path == "/v1/completions":
            samples = [(prompt, *self._sample(prompt, body)) for prompt in body["prompt"] for _ in range(body["n"])]
            return {"choices": [_completion(*sample) for sample in samples]}
        if path == "/inference/v1/generate":
            settings = body["sampling_params"]
            return {"choices": [_tokens(*self._sample(body["token_ids"], settings)) for _ in range(settings["n"])]}
        fixed = {"/v1/models": {"data": [{"id": str(self.folder)}]}, "/get_world_size": {"world_size": 1}}
        empty = ("/health", "/reset_prefix_cache", "/reset_encoder_cache", "/init_weight_transfer_engine")
        return (
            fixed | {each: {"success": True} for each in (*empty, "/start_weight_update", "/finish_weight_update")}
        )[path]

    def _update(self, info):
        assert sorted(info["names"]) == sorted(self.weights), "a reload must replace every weight, and name no other"
        for name, shape in zip(info["names"], info["shapes"], strict=True):
            assert shape == list(self.weights[name].shape)
            self.weights[name] = _WIRE.get(timeout=60).bfloat16()
        assert _WIRE.empty()
        self.updates.append(dict(self.weights))
        self._model = None
        return {}

    @torch.no_grad()
    def _sample(self, prompt, settings):
        """Return the tokens, their log-probabilities and their candidates, whatever the order of the requests."""
        self.prompts.append(prompt)
        if not self.samples:
            return prompt[: 2 + len(self.prompts) % 3], [-1.0] * (2 + len(self.prompts) % 3), None
        if self._model is None:
            (live := self.folder.with_name(f"live-{id(self)}")).mkdir(exist_ok=True)
            shutil.copy(self.folder / "config.json", live)
            save_file(self.weights, live / "model.safetensors", {"format": "pt"})
            with torch.random.fork_rng():
                self._model = from_pretrained(live, dtype=torch.float32)
        self._generator.manual_seed(sum(prompt) + 1000 * self.prompts.count(prompt))
        ids, log_probs, candidates = [], [], []
        while len(ids) < settings["max_tokens"] and not set(ids[-1:]) & set(settings["stop_token_ids"]):
            logits = self._model(torch.tensor([prompt + ids])).logits[0, -1] / settings["temperature"]
            best, tokens = logits.topk(settings["top_k"] or len(logits))
            place = int(torch.multinomial(best.softmax(0), 1, generator=self._generator))
            ids.append(int(tokens[place]))
            log_probs.append(float(best.log_softmax(0)[place]))
            candidates.append(tokens.tolist())
        return ids, log_probs, candidates


def _completion(prompt, ids, log_probs, _candidates):
    described = {
        "tokens": [f"token_id:{each}" for each in ids],
        "token_logprobs": log_probs,
        "top_logprobs": [None] * len(ids),
    }
    return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": described}


def _tokens(ids, log_probs, candidates):
    content = [
        {"token_id": each, "logprob": value, "top_logprobs": []} for each, value in zip(ids, log_probs, strict=True)
    ]
    return {"token_ids": ids, "logprobs": {"content": content}, "sampling_mask": candidates}


class _Engine:
    """As `NCCLTrainerWeightTransferEngine`: every rank reads the weights, and any that says it is rank 0 sends them."""

    model_update_group = None

    @classmethod
    def trainer_init(cls, init_info, *, client, source):
        engine = cls()
        engine.is_sender, engine.client, engine.source = init_info.rank == 0, client, source
        assert source.metadata
        assert engine.is_sender == (dist.get_rank() == 0)
        engine.post("init_weight_transfer_engine")
        return engine

    def post(self, path, body=None):
        if self.is_sender:
            requests.post(f"{self.client}/{path}", json=body or {}, timeout=60).raise_for_status()

    def send_weights(self):
        self.post("start_weight_update")
        for declared, (name, tensor) in zip(self.source.metadata, self.source.iter_full(), strict=True):
            assert declared == (name, tensor.dtype, tuple(tensor.shape))
            if self.is_sender:
                _send([(name, tensor)])
        names, _, shapes = zip(*self.source.metadata, strict=True)
        self.post("update_weights", {"update_info": {"names": names, "shapes": shapes}})
        self.post("finish_weight_update")


def _send(iterator, **_):
    for _name, tensor in iterator:
        _WIRE.put(tensor.detach().clone())


def install():
    """Make TRL find vLLM, for the rest of this rank's process."""
    module = mock.MagicMock(
        get_ip=lambda: "127.0.0.1",
        ParamMeta=namedtuple("ParamMeta", "name dtype shape"),
        WeightSource=object,
        HTTPVLLMWeightSyncClient=lambda url, timeout: url,
        NCCLTrainerInitInfo=SimpleNamespace,
        NCCLTrainerWeightTransferEngine=_Engine,
        packed_nccl_broadcast_producer=_send,  # TRL 1.20 calls this in place of the engine
    )
    transfer = ["base", "clients", "nccl_engine", "nccl_common", "packed_tensor", "inproc_engine"]
    parts = ["sampling_params", "utils.network_utils", *(f"distributed.weight_transfer.{part}" for part in transfer)]
    sys.modules.update(dict.fromkeys(("vllm", *(f"vllm.{part}" for part in parts)), module))
    for each in (import_utils, distillation_trainer, grpo_trainer):
        each.is_vllm_available = lambda min_version=None: True
    importlib.reload(vllm_client)
    importlib.reload(vllm_generation)
    client = vllm_client.VLLMClient
    name = "_check_weight_transfer" if hasattr(client, "_check_weight_transfer") else "init_communicator"  # TRL 1.20's
    check = getattr(client, name)
    setattr(client, name, lambda self, device: check(self, "cuda"))


@contextmanager
def serving(server):
    """Yield the settings with which a trainer finds the server. Only the first rank has one, or uses them."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = json.dumps(server.answer(self.path, json.loads(body or "{}"))).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{http.server_port}"
            yield {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url, "generation_kwargs": None}
        finally:
            http.shutdown()
