"""What the quality gate has a model do: predict real prose and code, and find facts that are buried in them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from luce.bench.recall import Case, Haystack, recall_cases
from luce.codegen.plan import ceil_div
from luce.engine.loading import Prepared
from luce.engine.runner import Feed, Outputs, Runner
from luce.serve.events import Kind
from luce.serve.openai.chat_request import ChatBody
from luce.tune.serving_trial import Session, open_session

# The rows at each text's end whose logits are compared. All that comes before them is in the cache by then.
SCORED_ROWS = 96
REPLY_TOKENS = 32


@dataclass(frozen=True)
class Findings:
    logits: NDArray[np.float32]
    # The numbers of the cases that were answered rightly.
    facts: frozenset[int]


def probe(prepared: Prepared, tokens: int) -> Findings:
    """On texts of about so many tokens."""
    config, logits, cases = prepared.config, [], []
    config.pflash.threshold = 1  # these texts stand in for the longer ones that it lets through
    with open_session(prepared) as session:
        tokenizer = session.model.tokenizer
        for haystack in Haystack:
            text = tokenizer.encode(haystack.text()[: 8 * tokens])[:tokens]
            with session.awake():
                logits.append(_last_logits(session.runner, text))
            count = ceil_div(config.tune.quality.cases, len(Haystack))
            cases += recall_cases(haystack, len(tokenizer.decode(text)), count)
        facts = frozenset(number for number, case in enumerate(cases) if _finds(session, case))
    return Findings(np.concatenate(logits), facts)


def _finds(session: Session, case: Case) -> bool:
    request = {"messages": [{"role": "user", "content": case.prompt}], "temperature": 0, "reasoning_effort": "none"}
    return case.is_found(session.answer(ChatBody.model_validate(request), REPLY_TOKENS).end.joined(Kind.TEXT))


def _last_logits(runner: Runner, tokens: list[int]) -> NDArray[np.float32]:
    limits, sequence, logits = runner.manifest.limits, runner.new_sequence(), []
    read, scored, rows = tokens[:-SCORED_ROWS], tokens[-SCORED_ROWS:], min(limits.rows, limits.outputs)
    for start in range(0, len(read), limits.rows):
        runner.forward([Feed(sequence, read[start : start + limits.rows], outputs=Outputs.NONE)])
    for start in range(0, len(scored), rows):
        runner.forward([Feed(sequence, scored[start : start + rows], outputs=Outputs.ALL)])
        logits.append(runner.logits())
    runner.release(sequence)
    return np.concatenate(logits)
