"""Measures what an agent's history of 50 screenshots costs the server in each turn. It needs no model.

Run it in tests/ as `python -m support.measure_screenshots`. The engine is scripted, so the times are preparation alone.
"""

import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, sleep

import numpy as np
from PIL import Image

from support.dialects import CHAT
from support.images import content, image_file, install, seeing_model
from support.scripted import scripted_server

SCREENSHOTS, TURNS = 50, 5


def screenshot(seed):
    """A 1080p PNG whose band of noise makes it as large as a real one."""
    pixels = np.full((1080, 1920, 3), 240, np.uint8)
    pixels[:80] = np.random.default_rng(seed).integers(256, size=(80, 1920, 3))
    return image_file(Image.fromarray(pixels), compress_level=1)


def body_of(files):
    reply = {"role": "assistant", "content": "Next."}
    turns = [[{"role": "user", "content": content(CHAT, file, "Look.")}, reply] for file in files]
    return json.dumps({"messages": [message for turn in turns for message in turn][:-1], "max_tokens": 1}).encode()


def timed(server, body):
    """Returns the request's time, and the longest that another client waited meanwhile."""
    with ThreadPoolExecutor() as threads:
        started, longest = perf_counter(), 0.0
        response = threads.submit(server.http.post, CHAT.route, content=body, timeout=300)
        while not response.done():
            asked = perf_counter()
            server.http.get("/health")
            longest = max(longest, perf_counter() - asked)
            sleep(0.01)
        response.result().raise_for_status()
        return perf_counter() - started, longest


def report(server, name, bodies):
    seconds, pause = map(statistics.median, zip(*(timed(server, body) for body in bodies), strict=True))
    print(f"{name}: {len(bodies[-1]) / 1e6:.1f} MB in {seconds:.2f} s, and others waited up to {pause:.3f} s")


def main():
    files = list(map(screenshot, range(SCREENSHOTS + TURNS)))
    with scripted_server() as server:
        install(server, seeing_model("Qwen3.5-4B", server.config))
        timed(server, body_of([image_file()]))
        report(server, "All new", [history := body_of(files[:SCREENSHOTS])])
        report(server, "All cached", [history] * TURNS)
        report(server, "One new", [body_of(files[turn + 1 : turn + 1 + SCREENSHOTS]) for turn in range(TURNS)])


if __name__ == "__main__":
    main()
