"""The bodies that go to a server and come back, as vLLM shapes them."""

import math
from base64 import b64decode
from pathlib import Path
from typing import Any, NamedTuple

from burnish.errors import RunError
from burnish.sampler.protocol import Request
from burnish.types import Ids

Body = dict[str, Any]

MOST_STOPS = 4  # that vLLM takes. The client looks for all of them, and cuts the reply itself.
_MISSING = -9999  # vLLM's logprob for one that it does not have


class Drawn(NamedTuple):
    token: int
    logprob: float
    allowed: bytes | None


def loading(name: str, folder: Path) -> Body:
    return {"lora_name": name, "lora_path": str(folder)}


def unloading(name: str) -> Body:
    return {"lora_name": name}


def completion(request: Request, model: str, so_far: Ids = ()) -> Body:
    """Every setting is stated, or the model's generation_config.json would supply its own."""
    sampling = request.sampling
    body = {
        "model": model,
        "prompt": [*request.prompt, *so_far],
        "max_tokens": sampling.max_tokens - len(so_far),
        "min_tokens": max(min(sampling.min_tokens, sampling.max_tokens) - len(so_far), 0),
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "min_p": sampling.min_p,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "seed": request.seed + len(so_far),
        "stop": list(sampling.stop_sequences[:MOST_STOPS]),
        "stop_token_ids": list(sampling.stop_ids),
        "skip_special_tokens": False,
        "logprobs": 0,
        "return_token_ids": True,
    }
    return body | {"vllm_xargs": {"return_allowed_tokens": 1}} if sampling.truncates else body


def drawn(answer: Any, request: Request, vocabulary: int, url: str) -> list[Drawn]:
    try:
        choice = answer["choices"][0]
        tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        masks = choice.get("allowed_tokens") or [None] * len(tokens)
        found = [
            Drawn(token, logprob, b64decode(mask) if mask else None)
            for token, logprob, mask in zip(tokens, logprobs, masks, strict=True)
        ]
        is_whole = all(
            0 <= one.token < vocabulary and _MISSING < one.logprob < math.inf for one in found
        )
    except (LookupError, TypeError, ValueError):
        found, is_whole = [], False
    if not (found and is_whole):
        raise RunError(
            f"The sampler at {url} did not return the id and the logprob of every token.",
            key="sampler.url",
            mend="Use burnish serve, or vLLM 0.32 or later, with the run's model.",
        )
    if request.sampling.truncates and not all(one.allowed for one in found):
        raise RunError(
            f"The sampler at {url} cannot report which tokens top_p, top_k or min_p allowed, and "
            "training needs to know them.",
            key="sampler.url",
            mend="Remove those settings from [train], or use burnish serve.",
        )
    return found
