"""Three learners as threads, whose messages are counted. The cluster's tests send real ones."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from reinforge.core.distributed import LearnerGroup, LinkBroken


class Network:
    """Takes the place of `torch.distributed`."""

    def __init__(self):
        self.exchanges = 0
        self._own = threading.local()
        self._barrier = threading.Barrier(3, timeout=10)
        self._sent = [None] * 3

    def run(self, learner):
        def work(rank):
            self._own.rank = rank
            return learner(LearnerGroup())

        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(work, range(3)))

    def get_rank(self):
        return self._own.rank

    def get_world_size(self):
        return 3

    def _from_all(self, tensor):
        self._sent[self._own.rank] = tensor.clone()
        if self._barrier.wait() == 0:
            self.exchanges += 1
        sent = torch.stack(self._sent)
        self._barrier.wait()
        return sent

    def all_to_all_single(self, received, sent):
        received.copy_(self._from_all(sent)[:, self._own.rank])

    def all_reduce(self, terms):
        terms.copy_(self._from_all(terms).sum(0))

    def broadcast(self, tensor, source):
        tensor.copy_(self._from_all(tensor)[source])


@pytest.fixture
def network(monkeypatch):
    network = Network()
    monkeypatch.setattr("reinforge.core.distributed.distributed", network)
    return network


@pytest.mark.parametrize(("size", "exchanges"), [(3, 4), (100_001, 6)])
def test_unequal_learners_get_the_same_sums_and_a_small_one_takes_one_exchange(network, size, exchanges):
    def learner(group):
        sums = []
        gradient = torch.zeros(size)
        moments = torch.full((2, 2), 7, dtype=torch.float64)
        add_gradient = group.add_sum(gradient, lambda: sums.append(gradient.unique().item()))
        add_moments = group.add_sum(moments, lambda: sums.append(moments.unique().item()))
        for _ in range(group.rank):
            gradient.fill_(10**group.rank)
            add_gradient()
        if group.rank < 2:
            moments.fill_(0.1)
            add_moments()
        group.join()
        return sums

    assert network.run(learner) == [[110, 100, 0.2]] * 3
    assert network.exchanges == exchanges


def test_buffers_of_all_dtypes_are_copied_in_one_exchange(network):
    def buffers(rank):
        return [torch.tensor([rank == 0]), torch.tensor(2**60 + rank), torch.arange(6.0).view(2, 3).T + rank]

    def learner(group):
        own = buffers(group.rank)
        group.copy_from_first(own)
        return own

    torch.testing.assert_close(network.run(learner), [buffers(0)] * 3, rtol=0, atol=0)
    assert network.exchanges == 1


def test_a_failed_exchange_is_told_apart_from_an_error_of_the_algorithm(network):
    def reset(*_):
        raise RuntimeError("Connection reset by peer")

    network.all_to_all_single = reset
    with pytest.raises(LinkBroken, match="Connection reset"):
        network.run(LearnerGroup.join)
