"""No image is built: that needs a Docker engine."""

import json
import re
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
DOCKERFILES = [CHECKOUT / "docker" / f"{name}.Dockerfile" for name in ("cuda", "rocm")]


def findings(path):
    return json.loads(subprocess.run(["dockerfile-utils", "lint", "--json", path], capture_output=True).stdout)


@pytest.mark.toolchain
@pytest.mark.parametrize("path", DOCKERFILES, ids=lambda path: path.stem)
def test_the_linter_finds_nothing_but_a_planted_fault(path, tmp_path):
    assert findings(path) == []
    (spoilt := tmp_path / "Dockerfile").write_text(path.read_text().replace("--from=", "--form="))
    assert "form" in findings(spoilt)[0]["message"]


@pytest.mark.parametrize("path", DOCKERFILES, ids=lambda path: path.stem)
def test_the_default_command_has_valid_settings(path, luce):
    command, *overrides = json.loads(re.search("^CMD (.*)", path.read_text(), re.MULTILINE)[1])
    serve = luce("config", *overrides, "--json")[command]
    assert serve["host"] == "0.0.0.0"
    assert f"\nEXPOSE {serve['port']}\n" in path.read_text()


def test_the_build_context_has_every_folder_of_the_package():
    kept = {line[1:] for line in (CHECKOUT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    linked = {path.resolve().name for path in (CHECKOUT / "src/luce").iterdir() if path.is_symlink()}
    assert "cli" in linked
    assert linked <= kept
