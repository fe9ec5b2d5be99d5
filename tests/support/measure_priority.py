"""Times a short request alone, and beside a long prefill with and without its priority.

Run `python -m support.measure_priority model=NAME ...` in tests/. On a CPU with one thread it counts CPU time.
"""

import random
import sys
import time

from luce.conf.compose import load_config
from luce.engine.scheduling import priority
from luce.engine.scheduling.requests import Request
from luce.pipeline import load_engine, prepare

LONG_TOKENS, SHORT_TOKENS, REPLY_TOKENS = 6144, 128, 16


def request(length, max_tokens):
    return Request(random.choices(range(1000, 30000), k=length), max_tokens)


def seconds_for_short(scheduler, clock, *, beside_long):
    """The short request arrives after the long one's first pass."""
    if beside_long:
        scheduler.submit(0, request(LONG_TOKENS, 1))
        scheduler.step()
    start = clock()
    scheduler.submit(1, request(SHORT_TOKENS, REPLY_TOKENS))
    while not any(update.key == 1 and update.finish for update in scheduler.step()):
        pass
    seconds = clock() - start
    scheduler.cancel(0)
    return seconds


def main(overrides):
    random.seed(0)
    prepared, _ = prepare(load_config(["kv.context=8192", "prefix_cache.disk_gb=0", *overrides]))
    runner, scheduler, _ = load_engine(prepared)
    hardware = prepared.config.hardware
    clock = time.process_time if (hardware.backend, hardware.compute_units) == ("cpu", 1) else time.perf_counter
    with runner:
        seconds_for_short(scheduler, clock, beside_long=False)  # this pages the weights in
        print(f"alone: {seconds_for_short(scheduler, clock, beside_long=False):.2f} s")
        print(f"beside a long prefill: {seconds_for_short(scheduler, clock, beside_long=True):.2f} s")
        priority.MAX_DEFERRED_STEPS = 0
        print(f"the same without priority: {seconds_for_short(scheduler, clock, beside_long=True):.2f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
