"""The vLLM timer's arithmetic, on an engine whose steps advance a fake clock."""

from types import SimpleNamespace

import pytest

from luce.bench.vllm_timer import timer

CHUNK, REPLY, STEP_SECONDS, TOKEN_SECONDS = 100, 9, 0.01, 0.001


class Engine:
    """Prefills one chunk a step, and decodes for each request whose prompt has ended."""

    model_config = SimpleNamespace(get_vocab_size=lambda: 50)

    def __init__(self):
        self.now, self.requests = 0.0, []

    def add_request(self, request_id, prompt, sampling):
        self.requests.append(SimpleNamespace(prompt=len(prompt["prompt_token_ids"]), reply=REPLY))

    def has_unfinished_requests(self):
        return any(request.reply for request in self.requests)

    def step(self):
        prefilling = next((request for request in self.requests if request.prompt), None)
        self.now += CHUNK * TOKEN_SECONDS if prefilling else STEP_SECONDS
        if prefilling:
            prefilling.prompt -= CHUNK
        outputs = [request for request in self.requests if request.reply and not request.prompt]
        for request in outputs:
            request.reply -= 1
        return outputs


@pytest.mark.parametrize(("text", "users", "context"), [("300", 1, 300), ("3x200", 3, 200)])
def test_prefill_and_steps_are_timed_apart(text, users, context, monkeypatch):
    engine = Engine()
    monkeypatch.setattr(timer, "perf_counter", lambda: engine.now)
    assert list(timer.measure(engine, None, [timer.workload(text)])) == [
        {"users": users, "context": context, "prefill_tokens_per_second": 1000, "step_ms": 10}
    ]
