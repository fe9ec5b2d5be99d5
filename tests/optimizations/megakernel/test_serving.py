"""`luce serve` on a GPU gives the same text through either executor."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.server import serving
from support.targets import Target
from support.tiny import tiny_model

pytestmark = pytest.mark.gpu
BODIES = [{"prompt": f"Count from {n}: " * 20, "max_tokens": 24, "seed": n, "ignore_eos": True} for n in range(4)]


@pytest.mark.parametrize("draft", ["none", "lookup"])
def test_concurrent_replies_equal_the_graphs(tmp_path, draft):
    model, texts = tiny_model(tmp_path, "qwen35", types=("Q4_K", "Q6_K", "F16")), {}
    settings = [f"model={model.path}", f"hardware={Target.local_gpu}", f"draft={draft}"]
    settings += ["kv.context=2048", "prefix_cache.disk_gb=0"]
    # A larger pass rounds according to which prompts share it, and that depends on when they arrive.
    settings += ["batch.tokens=64", "batch.outputs=64", "batch.tree_tokens=64"]
    for enabled in (False, True):
        with serving(tmp_path, *settings, f"megakernel.enabled={enabled}") as server, ThreadPoolExecutor(4) as pool:
            replies = pool.map(lambda body, http=server.http: http.post("/v1/completions", json=body).json(), BODIES)
            texts[enabled] = [reply["choices"][0]["text"] for reply in replies]
            assert server.http.get("/props").json()["settings"]["megakernel"]["enabled"] is enabled
    assert texts[True] == texts[False] and len(set(texts[True])) == len(BODIES)
