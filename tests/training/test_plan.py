from pathlib import Path
from typing import Annotated

import pytest
from pydantic import AfterValidator

import reinforge as rf


def test_a_users_validator_runs_once_before_its_algorithm_is_built():
    built_with = []

    class InPercent(rf.PPO):
        share: Annotated[float, AfterValidator(lambda percent: percent / 100)] = 1

        def build(self, learner):
            built_with.append(self.share)
            return super().build(learner)

    rf.Trainer(rf.Experiment(env="CartPole-v1", algorithm=InPercent(share=50))).close()
    assert built_with == [0.5]


def test_a_subclass_that_keeps_ppos_objective_cannot_take_a_setting_for_language_models():
    class Mine(rf.PPO):
        epochs: int = 3

    with pytest.raises(rf.SettingsError, match=r"kl_coef: applies only with network\.language_model"):
        rf.Trainer(rf.Experiment(env="CartPole-v1", algorithm=Mine(kl_coef=0.5)))


def test_a_table_behind_a_link_into_a_cache_trains_and_resumes():
    rows = [f"{step // 4},{step % 5},{step % 2},1,{step % 4 == 3}" for step in range(40)]
    Path("blob").write_text("\n".join(["visit,obs,action,reward,terminated", *rows]))
    Path("log.csv").symlink_to("blob")
    run = rf.train(algorithm="bc", dataset={"path": "log.csv", "episode": "visit"}, steps=2)
    assert run.experiment.dataset.path == (str(Path("log.csv").absolute()),)
    assert rf.resume(run.path, steps=4).metrics[-1]["updates"] == 4
