"""Every algorithm family gives the same weights eagerly and as CUDA graphs, and resumes."""

import pytest
import torch

import reinforge as rf
from tests.support import same_weights, stop_halfway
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
    assert not same_weights(halfway, captured.policy())
    torch.testing.assert_close(captured.policy().state_dict(), eager.policy().state_dict(), atol=2e-3, rtol=0)
