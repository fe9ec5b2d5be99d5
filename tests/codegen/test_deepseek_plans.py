"""What fusion and lowering make of DeepSeek V4, before any compiler runs."""

import pytest

from luce.codegen.generate import plan_of
from luce.codegen.plan import KV
from luce.codegen.program import BODY, COMMIT, Program
from luce.models.families import network_of
from support.targets import Target
from support.tiny_deepseek import deepseek_header


def plan_for(family, *settings, **shapes):
    network = network_of(deepseek_header(family, **shapes))
    return plan_of(Program.forward_pass(network), Target("sm_90").config(*settings))


def test_an_attention_sublayer_with_an_indexer_decodes_in_ten_launches():
    plan = plan_for("deepseek4", types="Q8_0", metadata={"attention.indexer.head_count": 32})
    templates = [call.kernel.template for call in plan.stages[BODY] if call.serves(1)]
    scan = templates.index("scan_entries")
    assert templates[scan - 5 : scan + 6] == [
        *("project_streams", "collapse_streams", "gemm", "prologue", "concurrent"),
        *("scan_entries", "select_entries", "compressed_attention", "prologue", "prologue", "project_streams"),
    ]


def test_a_cache_that_several_layers_read_is_committed_once():
    """Five windows, and two layers' entries and index keys. Only one of those layers pools tokens."""
    templates = [call.kernel.template for call in plan_for("deepseek41").stages[COMMIT]]
    assert sorted(templates) == ["compress"] + ["copy_rows"] * (5 + 2 * 2)


@pytest.mark.parametrize(("kv_type", "entry", "key"), [("f16", 1024, 256), ("fp8_fp4", 288, 72)])
def test_a_page_holds_the_entries_and_index_keys_of_its_tokens(kv_type, entry, key):
    """A page has 32 entries at a ratio of 2, and 64 at a ratio of 1."""
    released = {"head_dim": 512, "metadata": {"attention.indexer.key_length": 128}}
    assert plan_for("deepseek41", f"kv.type={kv_type}", **released).region_bytes[KV] == (32 + 64) * (entry + key)
