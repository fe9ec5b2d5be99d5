"""If one part of a split model fails or stalls, its requests get an error and the engine restarts."""

import asyncio
import os
from pathlib import Path

import pytest

from luce.conf.compose import load_config
from luce.engine.ipc.process import EngineDown, EngineProcess
from luce.engine.scheduling.requests import Request
from luce.pipeline import prepare
from support.faulty_parts import FAILS, STALLS, load_faulty_engine
from support.targets import LIMITS

SETTINGS = ["hardware=cpu", "hardware.compute_units=2", "split.devices=cpu,cpu", "kv.context=1024", *LIMITS]


async def answer(engine, first_token):
    """The prompt has several chunks, so the fault comes after the first chunk's call has returned."""
    updates, tokens = asyncio.Queue(), []
    engine.submit(Request([first_token, *[1] * 400], 4), updates.put_nowait)
    while not isinstance(update := await updates.get(), EngineDown):
        tokens += update.tokens
        if update.finish:
            return tokens
    return str(update)


@pytest.mark.slow
def test_a_request_gets_the_cause_and_the_next_engine_answers_as_before(weights, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parents[1]), os.getenv("PYTHONPATH", "")]))
    prepared, _ = prepare(load_config([f"model={weights.path}", *SETTINGS, "serve.stall_seconds=3"]))

    async def scenario():
        engine, loads = EngineProcess(prepared, load_faulty_engine, save_seconds=0), asyncio.Queue()
        running, found = asyncio.create_task(engine.run(loads.put_nowait)), []
        async with asyncio.timeout(300):
            for first_tokens in ([1, FAILS], [STALLS], [1]):
                await loads.get()
                found += [await answer(engine, token) for token in first_tokens]
        running.cancel()
        await asyncio.wait([running])
        return found

    before, failed, stalled, after = asyncio.run(scenario())
    assert "the device was lost" in failed and "serve.stall_seconds=3" in stalled
    assert len(before) == 4 and after == before
