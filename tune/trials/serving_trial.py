"""A trial of the serving stage: requests use the server's chat template, scheduler, drafter and prefix cache."""

from collections.abc import Sequence
from statistics import fmean

from luce.bench.session import open_session
from luce.engine.startup.loading import Prepared
from luce.serve.openai.chat_request import ChatBody
from luce.tune.profiles.record import Latency
from luce.tune.trials.prompt_files import question
from luce.tune.trials.reference_logits import TrialOutputs, record_outputs

# The warm-up captures the CUDA graphs and lets the adaptive budget measure step costs, as in a running server.
WARM_UP = question("Count from one to fifty in words.")
WARM_UP_TOKENS = 48


def count_uses(prepared: Prepared, requests: Sequence[ChatBody]) -> None:
    """Saves expert usage counts from these requests only. A trial's random tokens and zero routers would skew them."""
    prepared.config.experts.save_counts, prepared.config.experts.repeatable = True, False
    with open_session(prepared) as session:
        for body in requests:
            session.answer(body, prepared.config.tune.reply_tokens)


def serve_workload(
    prepared: Prepared, requests: Sequence[ChatBody], is_reference: bool
) -> tuple[Latency, TrialOutputs]:
    with open_session(prepared) as session:
        with session.drafter_loaded():
            outputs = record_outputs(session.runner, prepared.config, is_reference=is_reference)
        session.answer(WARM_UP, WARM_UP_TOKENS)
        replies = [session.answer(body, prepared.config.tune.reply_tokens) for body in requests]
    timings = [reply.end.timings for reply in replies]
    # A reply's first token is sampled by the prefill, so it is not a decoded token.
    tokens = sum(each.predicted_n - 1 for each in timings)
    steps = sum(reply.steps for reply in replies)
    latency = Latency(
        first_token_ms=round(fmean(reply.first_token_ms for reply in replies), 3),
        token_ms=round(sum(each.predicted_ms for each in timings) / max(tokens, 1), 4),
        reply_tokens=fmean(reply.max_tokens for reply in replies),
        tokens_per_step=round(tokens / steps, 3) if steps else 1,
    )
    return latency, outputs
