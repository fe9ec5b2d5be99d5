"""Features that cannot be combined are refused, and the manual lists just those."""

from pathlib import Path

import pytest

from luce.cli.main import main
from luce.conf.compose import load_config
from luce.conf.schema.conflicts import CONFLICTS
from luce.engine.startup import loading

MANUAL = Path(__file__).parents[2] / "docs" / "configuration.md"
# In the order of CONFLICTS.
EXAMPLES = [
    "megakernel.enabled=true",
    "draft=mtp draft.device=cpu",
    "draft=lookup draft.device=cpu",
    "draft=lookup draft.residency=request",
    "draft=lookup ddtree.chain=4",
    "draft=mtp",
    "experts.device=cpu experts.offload=false",
    "experts.device=cpu split.devices=cpu,cpu",
    "experts.resident=0.5",
    "model=deepseek-v4-flash kvflash.pool=4096",
    "kv.value_type=fp8_fp4",
    "memory.pool_slots=true split.devices=cpu,cpu",
]


@pytest.mark.parametrize("command", ["build", "tune", "run Hello"])
@pytest.mark.parametrize(("conflict", "example"), list(zip(CONFLICTS, EXAMPLES, strict=True)), ids=EXAMPLES)
def test_each_is_refused_with_its_reason_before_any_download(conflict, example, command, monkeypatch, capsys):
    monkeypatch.setattr(loading, "fetch", lambda _: pytest.fail("it was fetched"))
    assert main([*command.split(), "model=qwen3.6-27b", "hardware=cpu", *example.split()]) == 1
    assert f"{conflict.setting} cannot be combined with {conflict.beside}: {conflict.reason}" in capsys.readouterr().err


def test_the_manual_lists_the_same():
    table = MANUAL.read_text().partition("| Refused | Beside | Because |\n")[2].partition("\n\n")[0]
    rows = [tuple(row.replace("`", "").strip("| ").split(" | ")) for row in table.splitlines()[1:]]
    assert rows == [(each.setting, each.beside, each.reason) for each in CONFLICTS]


def test_small_limits_still_leave_a_pass_room_for_the_drafter_s_block():
    config = load_config(["model=qwen3.6-27b", "hardware=cpu", "ddtree.budget=3", "batch.outputs=8", "batch.tokens=8"])
    assert config.batch.outputs == config.batch.tokens == config.draft.shapes.block == 16
