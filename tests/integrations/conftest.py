import pytest

import trueact


@pytest.fixture(autouse=True)
def uninstrumented():
    yield
    trueact.uninstrument()
