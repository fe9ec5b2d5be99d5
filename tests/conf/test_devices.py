"""The names of devices: by back end and index, or by a hardware config."""

import pytest

from luce.conf.compose import load_config
from luce.conf.devices import find_device
from luce.conf.other_device import on_device, other_device
from luce.errors import LuceError
from support.machines import amd, fit, nvidia

RTX_3060 = nvidia("NVIDIA GeForce RTX 3060", compute_units=28)


@pytest.mark.parametrize(
    ("name", "label", "hardware", "is_present"),
    [
        ("cpu", "cpu", "cpu", True),
        ("cuda:1", "cuda:1", "rtx3060", True),
        ("hip", "hip:0", "gfx1100", True),
        ("rtx3060", "cuda:1", "rtx3060", True),
        ("h100", "cuda:2", "h100", False),
    ],
)
def test_a_name_finds_its_device(monkeypatch, name, label, hardware, is_present):
    fit(monkeypatch, nvidia(), RTX_3060, amd(compute_units=30))
    device = find_device(name, "draft.device")
    assert (device.label, device.hardware_name, device.found is not None) == (label, hardware, is_present)


def test_a_configs_name_stands_for_a_card_that_the_model_does_not_use(monkeypatch):
    config = load_config(["model=smollm2-135m", "hardware=rtx3060"])
    fit(monkeypatch, RTX_3060, RTX_3060)
    assert other_device(config, "rtx3060", "draft.device").label == "cuda:1"
    fit(monkeypatch, RTX_3060)
    with pytest.raises(
        LuceError, match=r"draft.device=rtx3060 is not a device of this machine; choose from cpu, cuda:0"
    ):
        other_device(config, "rtx3060", "draft.device").require_present()


def test_an_absent_card_is_described_by_its_config_and_the_cpu_keeps_its_settings(monkeypatch):
    fit(monkeypatch)
    config = load_config(["model=smollm2-135m", "hardware=r9700", "split.threads=3", "kernels.cpu.panel_m=7"])
    assert on_device(config, "strix-halo", "draft.device").hardware.arch == "gfx1151"
    on_cpu = on_device(config, "cpu", "draft.device")
    assert (on_cpu.hardware.compute_units, on_cpu.kernels.cpu.panel_m) == (3, 7)
