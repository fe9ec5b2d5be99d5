"""Times vLLM's prefill and its steps, with random weights in the shapes of a checkpoint's config.json.

Run it with the Python that has vLLM. It imports nothing from luce, and prints one line of JSON for each workload.
"""

import argparse
import json
import os
import random
from collections.abc import Iterator
from itertools import count, pairwise
from statistics import median
from time import perf_counter
from typing import Any

# As in luce's `bench.only` cases, a prompt is repeated only while its samples stay within this many tokens.
PREFILL_SAMPLE_TOKENS = 16384
ENGINE_DEFAULTS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "enable_prefix_caching": False,
    "max_num_batched_tokens": 8192,
}
_REQUEST_IDS = map(str, count())


def workload(text: str) -> tuple[int, int]:
    """Parses `32768` or `8x256` into the users and each one's context."""
    users, _, context = text.rpartition("x")
    return int(users or 1), int(context)


def fill_quantized_weights(model: Any) -> None:
    """vLLM's dummy loader leaves them constant, and tensor cores run faster on constants, which draw less power."""
    import torch

    for parameter in (each.data for each in model.parameters() if each.dim() > 1):
        if parameter.dtype == torch.float8_e4m3fn:
            parameter.copy_(torch.empty_like(parameter, dtype=torch.bfloat16).normal_())
        elif parameter.dtype == torch.int32:
            limits = torch.iinfo(torch.int32)
            parameter.random_(limits.min, limits.max)


def time_batch(engine: Any, sampling: Any, users: int, context: int) -> tuple[float, list[float]]:
    """Returns the seconds until each user has a token, and the seconds of each later step in which all of them run."""
    vocabulary = range(engine.model_config.get_vocab_size())
    prompts = [random.choices(vocabulary, k=context) for _ in range(users)]
    began = perf_counter()
    for prompt in prompts:
        engine.add_request(next(_REQUEST_IDS), {"prompt_token_ids": prompt}, sampling)
    full_steps = []
    while engine.has_unfinished_requests():
        if len(engine.step()) == users:
            full_steps.append(perf_counter())
    return full_steps[0] - began, [end - start for start, end in pairwise(full_steps)]


def measure(engine: Any, sampling: Any, workloads: list[tuple[int, int]]) -> Iterator[dict[str, float]]:
    """Each workload follows an untimed one of at most two chunks, in which Triton compiles its kernels."""
    for users, context in workloads:
        time_batch(engine, sampling, users, min(context, PREFILL_SAMPLE_TOKENS))
        repeats = max(1, min(5, PREFILL_SAMPLE_TOKENS // (users * context)))
        runs = [time_batch(engine, sampling, users, context) for _ in range(repeats)]
        yield {
            "users": users,
            "context": context,
            "prefill_tokens_per_second": round(users * context / median(prefill for prefill, _ in runs)),
            "step_ms": round(1e3 * median(step for _, steps in runs for step in steps), 3),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with a config.json, or a repository on Hugging Face")
    parser.add_argument("workloads", nargs="+", type=workload, help="contexts, such as 32768, or 8x256 for eight users")
    parser.add_argument("--steps", type=int, default=40, help="tokens of each reply")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments of vllm.LLM, as a JSON object")
    arguments = parser.parse_args()

    # The engine then runs in this process, where each of its steps can be timed.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    limits = {
        "max_model_len": max(context for _, context in arguments.workloads) + 2 * arguments.steps,
        "max_num_seqs": max(users for users, _ in arguments.workloads),
    }
    llm = LLM(arguments.model, **(ENGINE_DEFAULTS | limits | arguments.engine))
    llm.apply_model(fill_quantized_weights)
    sampling = SamplingParams(temperature=0, max_tokens=arguments.steps, ignore_eos=True, detokenize=False)
    for result in measure(llm.llm_engine, sampling, arguments.workloads):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
