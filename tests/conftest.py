"""Keeps the tests out of the user's LUCE_HOME, skips GPU tests where there is no GPU, and seeds hypothesis."""

import re
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from luce.conf import detect, files
from luce.models.sources import resolve
from luce.progress import notice_once
from support.hub import standing_in
from support.targets import Target

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, which the tests and their processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The folders of LUCE_HOME that hold only caches, which the whole run shares.
SHARED = ("builds", "models")


def pytest_addoption(parser):
    text = "the hardware config for which GPU tests build in place of `auto`, such as sm_86 to test its PTX"
    parser.addoption("--gpu-hardware", default="auto", help=text)


def pytest_configure(config):
    Target.local_gpu = config.getoption("gpu_hardware")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("exhaustive.txt").read_text(encoding="utf-8").splitlines()
    pattern = re.compile("|".join(line for line in lines if line and not line.startswith("#")))
    for item in items:
        is_slow = item.get_closest_marker("slow") or item.get_closest_marker("toolchain")
        if is_slow and pattern.search(item.nodeid):
            item.add_marker(pytest.mark.exhaustive)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not detect.gpus():
        pytest.skip("no GPU")


@pytest.fixture(scope="session")
def caches(request, tmp_path_factory):
    """One folder for the run, however many processes share its tests."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if hasattr(request.config, "workerinput") else own) / "caches"
    for name in SHARED:
        (folder / name).mkdir(parents=True, exist_ok=True)
    return folder


def empty_home(caches, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for name in SHARED:
        (home / name).symlink_to(caches / name)
    return home


@pytest.fixture(scope="session", autouse=True)
def session_home(caches, tmp_path_factory):
    """The LUCE_HOME of fixtures that outlive one test."""
    home = empty_home(caches, tmp_path_factory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LUCE_HOME", str(home))
        yield home


@pytest.fixture(autouse=True)
def luce_home(caches, tmp_path_factory, monkeypatch):
    """Each test starts with no profiles, no configs of the user's and no last model."""
    home = empty_home(caches, tmp_path_factory)
    monkeypatch.setenv("LUCE_HOME", str(home))
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "ollama"))
    notice_once.cache_clear()
    return home


@pytest.fixture
def short_catalog(monkeypatch):
    """`luce models` plans two of the packaged models, and not all of them, which would take half a minute."""
    packaged = {path.stem for path in Path(files.__file__).with_name("model").glob("*.yaml")}
    hidden = packaged - {"smollm2-135m", "qwen3.6-27b"}
    listing = SimpleNamespace(names=lambda group: [name for name in files.names(group) if name not in hidden])
    monkeypatch.setattr("luce.cli.models.files", listing)


@pytest.fixture
def fake_hub(tmp_path):
    with standing_in(tmp_path / "hub") as hub:
        yield hub


@pytest.fixture(autouse=True)
def no_published_headers(request, monkeypatch):
    """A configured model has the header that its config implies, whatever the real hub serves today."""
    if "fake_hub" not in request.fixturenames:
        monkeypatch.setattr(resolve, "_may_differ_from_config", lambda model: False)
