"""Every algorithm family gives the same weights eagerly and as CUDA graphs, and resumes."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector

import reinforge as rf
from tests.support import stop_halfway
from tests.training.test_devices import EXPERIMENTS, on_policy


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_graphs_train_and_resume_as_eager_does(name, device):
    experiment = EXPERIMENTS[name]
    if experiment.dataset:
        pytest.importorskip("minari")
        rf.train(on_policy(experiment.env)).record("recorded", 2, explore=True)
    eager = rf.train(experiment, device=device, engine="eager")
    folder = stop_halfway(experiment.model_copy(update={"device": device, "engine": "captured"}))
    halfway = rf.Run(folder).policy()
    captured = rf.resume(folder, env=experiment.env)
    assert captured.metrics[-1]["engine"] == "captured"
    policies = halfway, captured.policy(), eager.policy()
    start, end, expected = (parameters_to_vector(it.parameters()) for it in policies)
    assert (end - expected).norm() < 0.1 * (end - start).norm()
    torch.testing.assert_close(captured.policy().state_dict(), eager.policy().state_dict(), atol=2e-3, rtol=0)
