"""Loads a split model whose devices fail or stall on request. An engine process imports this module."""

import threading

from luce.engine.runtime.library import NativeError
from luce.pipeline import load_engine

# A pass that starts with one of these tokens has that effect on the last part.
FAILS, STALLS = 13, 14


def load_faulty_engine(prepared):
    engine = load_engine(prepared)
    part = engine.runner.executors[-1]
    forward = part.forward

    def faulty_forward(batch):
        if batch[0].tokens[0] == FAILS:
            raise NativeError("the device was lost")
        if batch[0].tokens[0] == STALLS:
            threading.Event().wait()
        return forward(batch)

    part.forward = faulty_forward
    return engine
