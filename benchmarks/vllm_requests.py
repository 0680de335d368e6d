"""Checks what Burnish sends to a server against vLLM's own request classes. No GPU is needed.

    PYTHONPATH=vllm-0.36.0 python benchmarks/vllm_requests.py

vLLM accepts unknown fields in silence, so none may be left over.
The setup is in docs/asynchronous.md.
"""

from dataclasses import replace
from pathlib import Path

from vllm.entrypoints.openai.completion.protocol import (
    CompletionLogProbs,
    CompletionRequest,
    CompletionResponse,
    CompletionResponseChoice,
    UsageInfo,
)
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest

from burnish.sampler.protocol import Request
from burnish.sampler.remote import wire
from burnish.types import Sampling

PLAIN = Sampling(0.7, max_tokens=16, stop_ids=(2,))
SAMPLINGS = {
    "plain": PLAIN,
    "a least length": replace(PLAIN, min_tokens=64),
    "six stop sequences": replace(PLAIN, stop_sequences=tuple("abcdef")),
    "truncated": replace(PLAIN, top_k=20, top_p=0.9, min_p=0.05),
}
# What a model's generation_config.json may ask for, and a request must overrule.
DEFAULTS = {"temperature": 0.1, "top_p": 0.5, "top_k": 3, "min_p": 0.5, "repetition_penalty": 1.3}


def check_completion(sampling: Sampling, so_far: tuple[int, ...]) -> None:
    body = wire.completion(Request((1, 5, 9), sampling, seed=2**56 - 1), "step-1", so_far)
    request = CompletionRequest.model_validate(body)
    assert not request.model_extra, request.model_extra
    acting = request.to_sampling_params(body["max_tokens"], DEFAULTS)
    for name in (*DEFAULTS, "max_tokens", "min_tokens", "seed", "logprobs", "stop"):
        assert getattr(acting, name) == body[name], name


def check_adapters() -> None:
    bodies = {
        LoadLoRAAdapterRequest: wire.loading("step-1", Path("/runs/job/published/step-1")),
        UnloadLoRAAdapterRequest: wire.unloading("step-1"),
    }
    for kind, body in bodies.items():
        assert kind.model_validate(body).model_dump(exclude_unset=True) == body


def check_answer() -> None:
    logprobs = CompletionLogProbs(token_logprobs=[-0.5, -1.5])
    choice = CompletionResponseChoice(index=0, text="", token_ids=[7, 2], logprobs=logprobs)
    answer = CompletionResponse(model="step-1", choices=[choice], usage=UsageInfo()).model_dump()
    assert wire.drawn(answer, Request((1,), PLAIN), 10, "") == [(7, -0.5, None), (2, -1.5, None)]


def main() -> None:
    for name, sampling in SAMPLINGS.items():
        for so_far in ((), (7, 8)):
            check_completion(sampling, so_far)
        print(f"completion, {name}: valid")
    check_adapters()
    print("loading and unloading: valid")
    check_answer()
    print("an answer: read")


if __name__ == "__main__":
    main()
