import os
import socket
import subprocess
import sys

import pytest
import torch

from tests.ranks import close_pools

# Some tests fork, which is safe only with no worker threads and before CUDA has started. Much of
# torch starts it if it can, so only the ranks of tests/gpu see the GPUs.
torch.set_num_threads(1)
if "TEST_GPUS" not in os.environ:
    counting = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    count = int(subprocess.check_output(counting)) if torch.cuda._is_compiled() else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    os.environ.update(TEST_GPUS=str(count), TEST_VISIBLE_DEVICES=visible, CUDA_VISIBLE_DEVICES="")


collect_ignore = ["gpu"] if os.environ["TEST_GPUS"] == "0" else []


def pytest_terminal_summary(terminalreporter, config):
    if collect_ignore and config.args == ["tests"]:
        terminalreporter.line(
            "tests/gpu was left out for lack of a GPU; see `make test-gpu-double`."
        )


@pytest.fixture(scope="session", autouse=True)
def _pools():
    yield
    close_pools()


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
