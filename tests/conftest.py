import pytest
import torch

from tests.ranks import close_pools

# Ranks are forked from this process, which is safe only while it has no worker threads.
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _pools():
    yield
    close_pools()
