import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """The tensors are tiny, and waiting for a second thread is slow on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
