import pytest

from support.engine import tiny_weights


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    return tiny_weights(tmp_path_factory.getbasetemp())
