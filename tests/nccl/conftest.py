import pytest

import safecoll
from tests.nccl.doubles import backend, libnccl
from tests.nccl.doubles.gpu import GpuDouble


@pytest.fixture
def nccl():
    """The libnccl double, with no calls recorded and no results scripted."""
    double = libnccl.load()
    double.records()
    double.script()
    return double


@pytest.fixture
def doubles(nccl, monkeypatch, tmp_path):
    """Makes a GPU and a group in this process. A named group must have one rank, and moves data."""

    def build(kind="legacy", served="cpu", current=0, contexts=(), **group):
        backend.install(monkeypatch.setattr, gpu := GpuDouble(current, contexts), served)
        built.append(backend.BACKENDS[kind](gpu, **group))
        return gpu, built[-1]

    built = []
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setenv("NCCL_DOUBLE_FOLDER", str(tmp_path))
    monkeypatch.setattr("safecoll._collectives.call._warned_of_truncation", True)
    yield build
    nccl.double_finish(nccl.variable("launched").value)
    safecoll.configure(nccl="torch")
