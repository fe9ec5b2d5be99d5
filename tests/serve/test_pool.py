"""Several models behind one server, over scripted engines. Each model takes a little over 3 GiB."""

import asyncio
import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from luce.engine.ipc.process import EngineDown
from luce.engine.startup.memory import PartPlan
from luce.serve.pool import pool as pool_module
from luce.serve.pool.pool import ModelPool
from luce.serve.pool.served import ModelState
from support.dialects import DIALECTS
from support.scripted import scripted_config, scripted_member, scripted_server
from support.server import eventually, metrics_of

ROOM_FOR_ONE, ROOM_FOR_TWO = 4, 7
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}


def config_of(name, memory_gib):
    config = scripted_config(name)
    config.hardware.memory_gib, config.serve.log_requests = memory_gib, False
    return config


def in_pool(scenario, memory_gib, names="abc"):
    """Runs `scenario(pool, *models)`, with no HTTP server."""

    async def run():
        pool = ModelPool([scripted_member("plain", config_of(name, memory_gib))[0] for name in names])
        try:
            async with asyncio.timeout(20):
                await scenario(pool, *pool.models)
        finally:
            await pool.close()

    asyncio.run(run())


def with_room_for(memory_gib):
    def as_test(scenario):
        return lambda: in_pool(scenario, memory_gib)

    return as_test


def loaded(pool):
    return "".join(served.name for served in pool.models if served.holds_memory)


async def settle():
    await asyncio.sleep(0.02)


@with_room_for(ROOM_FOR_TWO)
async def test_the_least_recently_used_model_is_evicted(pool, a, b, c):
    for served, expected in [(a, "a"), (b, "ab"), (a, "ab"), (c, "ac"), (b, "bc")]:
        await pool.load(served)
        assert loaded(pool) == expected


@with_room_for(ROOM_FOR_TWO)
async def test_an_idle_model_is_evicted_before_a_busy_one(pool, a, b, c):
    await pool.lease(a).granted()
    await pool.load(b)
    await pool.load(c)
    assert loaded(pool) == "ac"


@with_room_for(ROOM_FOR_ONE)
async def test_models_on_different_devices_stay_loaded(pool, a, b, c):
    b.device = "cuda:1"
    for served in (a, b, c):
        await pool.load(served)
    assert loaded(pool) == "bc"


@with_room_for(ROOM_FOR_ONE)
async def test_a_split_model_makes_room_on_each_of_its_devices(pool, a, b, c):
    b.device = "cuda:1"
    c.planned = replace(c.planned, split=tuple(PartPlan(each.device, "", 0, 1, c.planned) for each in (b, a)))
    for served, expected in [(a, "a"), (b, "ab"), (c, "c"), (b, "b")]:
        await pool.load(served)
        assert loaded(pool) == expected


@with_room_for(100)
async def test_max_loaded_evicts_a_model_that_would_fit(pool, a, b, c):
    pool.settings.max_loaded = 2
    for served in (a, b, c):
        await pool.load(served)
    assert loaded(pool) == "bc"


@with_room_for(ROOM_FOR_ONE)
async def test_a_busy_model_cannot_starve_another(pool, a, b, _):
    running = pool.lease(a)
    await running.granted()
    first_b, later_a, later_b = pool.lease(b), pool.lease(a), pool.lease(b)
    await settle()
    assert loaded(pool) == "a" and not later_a.is_held
    running.close()
    await first_b.granted()
    last_b = pool.lease(b)
    assert (later_b.is_held, later_a.is_held, last_b.is_held) == (True, False, False)
    first_b.close()
    later_b.close()
    await later_a.granted()
    assert (loaded(pool), a.loads, b.loads) == ("a", 2, 1)


@with_room_for(ROOM_FOR_ONE)
async def test_a_client_that_gives_up_evicts_nothing(pool, a, b, _):
    await pool.lease(a).granted()
    abandoned, held_up = pool.lease(b), pool.lease(a)
    abandoned.close()
    assert held_up.is_held and (a.loads, b.loads, pool.in_flight) == (1, 0, 0)


@pytest.mark.parametrize("memory_gib", [ROOM_FOR_ONE, ROOM_FOR_TWO])
def test_random_requests_all_run_on_a_loaded_model_and_never_overfill_the_device(memory_gib):
    async def scenario(pool, *models):
        rng = random.Random(0)

        async def client():
            for _ in range(40):
                served, action = rng.choice(models), rng.random()
                if action < 0.1:
                    await pool.unload(served)
                    continue
                lease = pool.lease(served, rng.choice([None, 0, -1, 0.001]))
                if action > 0.2:  # otherwise the client disconnects while it waits
                    await lease.granted()
                    await asyncio.sleep(rng.random() / 1000)
                    assert served.state is ModelState.LOADED and len(loaded(pool)) <= memory_gib // 3
                lease.close()

        await asyncio.gather(*(client() for _ in range(6)))
        assert not pool.in_flight and all(served.loads > 3 and not served.leases for served in models)

    in_pool(scenario, memory_gib)


@with_room_for(100)
async def test_the_idle_timeout_starts_when_the_last_request_ends(pool, a, b, _):
    a.service.settings.idle_minutes = 0.005 / 60
    await pool.load(b)
    lease = pool.lease(a)
    await lease.granted()
    await settle()
    assert loaded(pool) == "ab"
    lease.close()
    await a.engine_ended()
    assert loaded(pool) == "b" and b.seconds_until_unload == math.inf


@with_room_for(100)
async def test_keep_alive_overrides_the_idle_timeout_until_the_model_is_unloaded(pool, a, *_):
    a.service.settings.idle_minutes = 1
    await pool.load(a, -1)
    await pool.load(a)
    assert a.seconds_until_unload == math.inf
    await pool.load(a, 0)
    await a.engine_ended()
    await pool.load(a)
    assert 50 < a.seconds_until_unload <= 60


@with_room_for(100)
async def test_unloading_by_hand_waits_for_the_running_request(pool, a, *_):
    lease = pool.lease(a)
    await lease.granted()
    unloading = asyncio.create_task(pool.unload(a))
    await settle()
    assert a.state is ModelState.LOADED and not unloading.done()
    lease.close()
    await unloading
    assert a.state is ModelState.UNLOADED


@with_room_for(ROOM_FOR_ONE)
async def test_a_shutdown_fails_the_requests_that_wait_for_a_load(pool, a, b, _):
    await pool.lease(a).granted()
    waiting = pool.lease(b)
    await pool.close()
    with pytest.raises(EngineDown, match="shutting down"):
        await waiting.granted()
    assert loaded(pool) == ""


@pytest.fixture(scope="module")
def swapping_server():
    fast = config_of("Fast", ROOM_FOR_ONE)
    fast.kv.context = 1024
    with scripted_server("plain", config_of("deep", ROOM_FOR_ONE), [("plain", fast)]) as server:
        yield server


@pytest.fixture
def server(swapping_server):
    for name, engine in swapping_server.engines.items():
        engine.reset()
        engine.says(f"I am {name}.")
    for name in ("Fast", "deep"):
        swapping_server.post("/v1/models/load", {"model": name}).raise_for_status()
    return swapping_server


def chat(server, model, **fields):
    return server.post("/v1/chat/completions", HELLO | {"model": model} | fields)


def states(server):
    return server.http.get("/health").json()["models"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("deep", "deep"), ("Fast", "Fast"), ("fast:latest", "Fast"), ("gpt-5", "deep"), (None, "deep"), (7, "deep")],
)
def test_a_request_chooses_its_model_by_name(server, name, expected):
    reply = chat(server, name).json()
    assert (reply["model"], reply["choices"][0]["message"]["content"]) == (expected, f"I am {expected}.")


def test_a_large_body_chooses_its_model_too(server):
    assert chat(server, "Fast", user="x" * 2**19).json()["model"] == "Fast"


def test_a_bad_request_and_a_token_count_load_nothing(server):
    overflow = chat(server, "Fast", messages=[{"role": "user", "content": "x" * 2000}])
    assert overflow.status_code == 400 and "1024 tokens" in overflow.text
    assert server.post("/v1/messages/count_tokens", HELLO | {"model": "Fast"}).json()["input_tokens"] > 0
    assert states(server) == {"deep": "loaded", "Fast": "unloaded"}


def test_concurrent_alternating_requests_all_succeed(server):
    names = ["deep", "Fast"] * 25
    with ThreadPoolExecutor(5) as clients:
        replies = list(clients.map(lambda name: chat(server, name).json(), names))
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == [f"I am {name}." for name in names]


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: type(dialect).__name__)
def test_a_stream_gets_heartbeats_while_its_model_loads(server, dialect, monkeypatch):
    monkeypatch.setattr(server.pool.find("Fast").service.settings, "heartbeat_seconds", 0.01)
    body = {"model": "Fast", "stream": True, "input": "Hello"} | HELLO
    server.engines["Fast"].load_seconds = 0.3
    with server.http.stream("POST", dialect.route, json=body) as response:
        chunks = [(chunk, len(server.engines["Fast"].requests)) for chunk in response.iter_raw()]
    assert sum(not submitted for _, submitted in chunks) > 2 and len(server.engines["Fast"].requests) == 1
    assert b"failed" not in b"".join(chunk for chunk, _ in chunks)


def test_a_model_that_fails_to_load_gets_a_503_and_the_other_serves(server, stream, monkeypatch):
    server.engines["Fast"].load_error = "the file is gone"
    refusal = chat(server, "Fast", stream=stream)
    assert (refusal.status_code, refusal.json()["error"]["message"]) == (503, "Fast failed to load: the file is gone")
    assert chat(server, "deep").status_code == 200
    # A retry soon afterwards evicts nothing.
    assert chat(server, "Fast").status_code == 503 and states(server) == {"deep": "loaded", "Fast": "failed"}
    assert server.http.get("/v1/models/Fast").json()["status"] == {"value": "failed", "error": "the file is gone"}
    assert [server.http.get(f"/health{query}").status_code for query in ("", "?model=Fast")] == [200, 503]
    server.engines["Fast"].load_error = None
    monkeypatch.setattr(pool_module, "RETRY_SECONDS", 0)
    assert chat(server, "Fast").status_code == 200


def test_a_load_that_fails_after_the_headers_ends_the_stream_with_its_cause(server, monkeypatch):
    monkeypatch.setattr(server.pool.find("Fast").service.settings, "heartbeat_seconds", 0.01)
    server.engines["Fast"].load_seconds, server.engines["Fast"].load_error = 0.2, "the file is gone"
    last = json.loads(chat(server, "Fast", stream=True).text.rpartition("data: ")[2])
    assert last["error"]["message"] == "Fast failed to load: the file is gone"
    eventually(lambda: not server.pool.in_flight)


def test_the_reports_know_every_model(server):
    listed = server.http.get("/v1/models").json()["data"]
    described = [(each["id"], each["status"]["value"], each["context_length"]) for each in listed]
    assert described == [("deep", "loaded", 200_000), ("Fast", "unloaded", 1024)]
    props = server.http.get("/props?model=fast").json()
    assert (props["model"], props["context_length"]) == ("Fast", 1024)
    assert [each["id"] for each in props["models"]] == ["deep", "Fast"]
    metrics = metrics_of(server)
    assert [metrics[f'luce_model_loaded{{model="{name}"}}'] for name in ("deep", "Fast")] == [1, 0]
    assert "\nluce_model_loaded 0.0\n" in server.http.get("/metrics?model=Fast").text
    assert states(server) == {"deep": "loaded", "Fast": "unloaded"}


def test_unloading_by_hand_leaves_the_server_healthy(server):
    mistyped = server.post("/v1/models/unload", {"model": "deeep"})
    assert mistyped.status_code == 404 and "'deep'" in mistyped.text and states(server)["deep"] == "loaded"
    assert server.http.post("/v1/models/unload").json()["success"]
    assert server.http.get("/health").status_code == 200 and set(states(server).values()) == {"unloaded"}
    assert chat(server, None).status_code == 200
