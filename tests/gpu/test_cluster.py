"""Ray's actors work on a GPU. NCCL has only one rank here, since two cannot share a GPU."""

import pytest
import torch

import reinforge as rf
from tests.support import on_cue, stop_halfway
from tests.toys import Recall


@pytest.fixture
def ray(gpu):
    module = pytest.importorskip("ray")
    from reinforge.training.cluster.session import connected

    with connected("local"):
        yield module


def test_a_runner_and_a_learner_share_a_gpu_and_learn_and_resume(ray):
    cluster = {"runners": 1, "runner_gpus": 0.25, "learners": 1, "learner_gpus": 0.5}
    network = {"hidden": [64], "memory": "gru", "memory_size": 32, "window": 4}
    run = rf.resume(stop_halfway(on_cue(Recall, network=network, steps=8000, device="cuda", cluster=cluster)))
    assert run.metrics[-1]["engine"] == "captured"
    assert run.evaluate().mean_return == 1


def test_nccl_starts_from_rays_store_and_sums_on_the_gpu(ray):
    def summed():
        from reinforge.training.cluster.remote import _meet, _RayStore

        store = _RayStore("alone")
        group = _meet(store, 0, 1)
        terms = torch.arange(3.0, device="cuda")
        group.copy_from_first([terms])
        result = group.add_sum(terms, terms.tolist)()
        torch.distributed.destroy_process_group()
        return result

    assert ray.get(ray.remote(num_gpus=1)(summed).remote()) == [0, 1, 2]
