import pytest

from support.dialects import DIALECTS
from support.engine import tiny_weights
from support.scripted import scripted_server


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    return tiny_weights(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def qwen_server():
    with scripted_server() as server:
        yield server


@pytest.fixture
def api(qwen_server):
    """The real server with Qwen3.5's template, over a scripted engine. Change its settings with monkeypatch."""
    qwen_server.engine.reset()
    qwen_server.use("Qwen3.5-4B")
    return qwen_server


@pytest.fixture(params=DIALECTS, ids=lambda dialect: type(dialect).__name__)
def dialect(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def stream(request):
    return request.param
