"""Keeps Python's garbage collector from stalling a stream of tokens."""

import gc


def freeze_heap() -> None:
    """Exempts all that exists now from later collections. Call it once start-up has ended.

    A full collection would otherwise visit every module and the vocabulary, which takes as long as ten decode steps.
    """
    gc.collect()
    gc.freeze()
