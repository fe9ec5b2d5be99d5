import json
import platform

import pytest

from luce.build import checks
from luce.cli.main import main
from support.machines import amd, fit, nvidia, write_tree


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    fit(monkeypatch)
    monkeypatch.setattr(checks, "ROOT", tmp_path)


def check(capsys, *overrides):
    status = main(["check", "--json", *overrides])
    result = json.loads(capsys.readouterr().out)
    faults = {finding["topic"]: finding["text"] for finding in result["findings"] if finding["status"] != "ok"}
    return status, result["backends"], faults


def test_the_cpu_is_enough(capsys):
    assert main(["check"]) == 0
    assert "Working back ends: cpu\n" in capsys.readouterr().out


def test_it_fails_when_no_back_end_works(capsys):
    status, backends, faults = check(capsys, "toolchain.cxx_compiler=missing")
    assert (status, backends) == (1, [])
    assert "correct the path" in faults["toolchain"]


def test_a_gpu_works_only_with_a_driver_that_is_new_enough(monkeypatch, capsys):
    fit(monkeypatch, nvidia())
    assert check(capsys)[:2] == (0, ["cpu", "cuda"])
    fit(monkeypatch, nvidia(driver_toolkit="11.8", free_bytes=0))
    status, backends, faults = check(capsys)
    assert (status, backends) == (0, ["cpu"])
    assert "update the driver" in faults["driver"]
    assert "close the programs" in faults["memory"]


def test_a_card_with_no_driver_is_noticed(tmp_path, capsys):
    write_tree(tmp_path / "sys/bus/pci/devices/0000:01:00.0", {"class": "0x030000\n", "vendor": "0x10de\n"})
    assert "install driver 580" in check(capsys)[2]["driver"]


def test_an_amd_gpu_needs_access_to_its_device_file(monkeypatch, capsys):
    fit(monkeypatch, amd())
    assert "usermod" in check(capsys, "toolchain.hip_compiler=missing")[2]["driver"]


@pytest.mark.parametrize(
    ("kernel", "remedy"), [("4.4.0-19041-Microsoft", "--set-version"), ("6.6.36-microsoft-standard-WSL2", "in Windows")]
)
def test_wsl_gets_its_own_advice(kernel, remedy, monkeypatch, capsys):
    monkeypatch.setattr(platform, "release", lambda: kernel)
    assert remedy in check(capsys)[2]["wsl2"]
