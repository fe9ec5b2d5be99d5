"""The log-probabilities of a prompt's own tokens."""

from luce.engine.runtime.logprobs import logprobs_of
from luce.engine.runtime.runner import Runner, ScheduledSequence
from luce.engine.scheduling.jobs import Job
from luce.engine.scheduling.requests import Logprobs


def score_chunk(runner: Runner, job: Job, index: int, chunk: ScheduledSequence) -> None:
    """The chunk was sequence `index` of the runner's last pass. Each token's logits score the prompt's next token.

    An image's tokens are given and not predicted, so each is reported as its placeholder, with a probability of 1.
    """
    end, alternatives = chunk.sequence.cached, job.request.prompt_logprobs or 0
    start = end - len(chunk.tokens)
    del job.prompt_logprobs[start:]  # a preempted job may prefill some tokens again
    outputs = runner.executor.sampled_outputs(index)
    for position, token in enumerate(job.tokens[start + 1 : end + 1], start + 1):
        if token < 0:
            job.prompt_logprobs.append(Logprobs(job.request.prompt[position], 0.0, []))
        else:
            # The outputs are counted from the end, since a layered pass has only its last token's.
            logits = runner.read("logits", 1, outputs[position - end - 1])[0]
            job.prompt_logprobs.append(logprobs_of(logits, token, alternatives))
