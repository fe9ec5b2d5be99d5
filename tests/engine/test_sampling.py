from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from luce.engine.runtime.library import ADJUSTMENT
from luce.engine.runtime.sampling import IN_PROMPT, LogitAdjustments, Sampling

tokens = st.lists(st.integers(0, 6), min_size=1, max_size=5)


@given(st.lists(st.tuples(tokens, st.booleans()), max_size=8), st.integers(0, 12))
def test_the_table_counts_generated_tokens_and_forgets_uncommitted_ones(passes, prompt):
    bias = {2: 1.5, 9: -3.0}
    adjustments = LogitAdjustments(Sampling(frequency_penalty=0.5, logit_bias=bias, generated_from=prompt))
    committed = []
    for scheduled, commits in passes:
        entries = list(ADJUSTMENT.iter_unpack(adjustments.table(committed, scheduled)))
        assert len({token for token, _, _ in entries}) == len(entries)
        assert {token: occurrences for token, occurrences, _ in entries if occurrences} == Counter(
            (committed + scheduled)[prompt:]
        )
        assert {token: value for token, _, value in entries if value} == bias
        committed += scheduled if commits else []


def test_without_a_penalty_nothing_is_counted():
    assert not Sampling(temperature=1.0).adjusts
    assert LogitAdjustments(Sampling(logit_bias={4: 2.0})).table([1, 2], [3]) == ADJUSTMENT.pack(4, 0, 2.0)


@pytest.mark.parametrize(("window", "marked"), [(None, {1, 2, 3}), (2, {2, 3}), (0, set())])
def test_only_the_repetition_penalty_counts_the_prompt(window, marked):
    adjustments = LogitAdjustments(Sampling(repetition_penalty=1.1, generated_from=4, repetition_window=window))
    adjustments.table([1, 1], [2, 3])
    table = {token: count for token, count, _ in ADJUSTMENT.iter_unpack(adjustments.table([1, 1, 2, 3, 3], [4]))}
    assert {token for token, count in table.items() if count & IN_PROMPT} == marked
    assert {token: count % IN_PROMPT for token, count in table.items() if count % IN_PROMPT} == {3: 1, 4: 1}
