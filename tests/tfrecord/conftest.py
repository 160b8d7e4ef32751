import pytest

from formatbench.tfrecord import compiled


@pytest.fixture(scope="session")
def native():
    if compiled.native is None:
        pytest.skip("the C module is not built")
    return compiled.native


@pytest.fixture(params=["c", "protobuf"])
def implementation(request, monkeypatch):
    monkeypatch.setattr(
        compiled, "native", request.getfixturevalue("native") if request.param == "c" else None
    )
