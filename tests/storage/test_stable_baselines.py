import zipfile

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env

import reinforge as rf
from tests.toys import Anything


def shifted():
    return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32([1]), np.float32([7]))


def saved(kind, env, **policy_kwargs):
    model = kind("MlpPolicy", env() if callable(env) else gym.make(env), seed=0, policy_kwargs=policy_kwargs)
    for parameter in model.policy.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.save("model.zip")
    return model


@pytest.mark.parametrize(
    ("kind", "env", "policy_kwargs"),
    [
        (sb3.PPO, "CartPole-v1", {"net_arch": {"pi": [16, 8, 8], "vf": [32]}, "activation_fn": torch.nn.ELU}),
        (sb3.PPO, shifted, {}),
        (sb3.A2C, "FrozenLake-v1", {}),
        (sb3.DQN, "CartPole-v1", {}),
        (sb3.DQN, lambda: Anything(gym.spaces.Box(0, 255, (8,), np.uint8)), {}),
        (sb3.SAC, shifted, {"net_arch": [32]}),
        (sb3.TD3, shifted, {"net_arch": [32, 16]}),
    ],
)
def test_a_run_starts_with_the_models_actions(kind, env, policy_kwargs):
    model = saved(kind, env, **policy_kwargs)
    with rf.Trainer({"env": env, "algorithm": kind.__name__, "init_from": "model.zip", "num_envs": 1}) as trainer:
        actor, space = trainer.policies["default"].actor(), model.observation_space
        for seen in (
            space.sample() % 16 if space.dtype == np.uint8 else space.sample().clip(-2, 15) for _ in range(20)
        ):
            assert actor.act(seen) == pytest.approx(model.predict(seen, deterministic=True)[0], abs=1e-4)
        if hasattr(model.policy, "log_std"):
            normal = model.policy.get_distribution(torch.tensor(seen)[None]).distribution
            action, bounds = torch.tensor((decision := actor.decide(seen)).action), model.action_space
            # An action at a bound has the probability of all that is clipped to it.
            clipped = {bounds.low.item(): normal.cdf(action), bounds.high.item(): 1 - normal.cdf(action)}
            wanted = clipped.get(action.item(), normal.log_prob(action).exp())
            assert decision.log_prob == pytest.approx(wanted.log().item(), abs=1e-4)
        trainer.iterate()
    assert rf.Trainer.resume(trainer.run_dir, env=env).close() is None


def test_pqn_without_its_norm_starts_from_a_dqn():
    model, settings = saved(sb3.DQN, "CartPole-v1"), {"algorithm": "pqn", "network": {"norm": "none"}}
    with rf.Trainer({"env": "CartPole-v1", "init_from": "model.zip"} | settings) as trainer:
        values = trainer.policies["default"].actor().decide(np.ones(4)).q_values["action"]
    assert values == pytest.approx(model.q_net(torch.ones(1, 4))[0].tolist(), abs=1e-5)


@pytest.mark.parametrize("layer", [torch.nn.BatchNorm1d(8), torch.nn.LayerNorm(8), torch.nn.Dropout()])
@pytest.mark.parametrize("place", [1, 3])
def test_a_layer_that_is_not_read_is_refused(layer, place):
    model = saved(sb3.SAC, shifted, net_arch=[8, 8])
    model.policy.actor.latent_pi.insert(place if layer.state_dict() else 1, layer)
    model.save("model.zip")
    with pytest.raises(rf.SettingsError, match=r"more than linear layers and activations: actor\.latent_pi"):
        rf.Trainer({"env": shifted, "algorithm": "sac", "init_from": "model.zip"})


class Doubling(sb3.common.torch_layers.FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


def test_a_model_whose_inputs_were_changed_outside_its_weights_is_refused():
    saved(sb3.PPO, "CartPole-v1", features_extractor_class=Doubling)
    with pytest.raises(rf.SettingsError, match=r"features extractor is .*Doubling"):
        rf.Trainer({"env": "CartPole-v1", "init_from": "model.zip"})
    env = sb3.common.vec_env.VecNormalize(make_vec_env("CartPole-v1"))
    model = sb3.A2C("MlpPolicy", env).learn(5)
    model.save("model.zip")
    with pytest.raises(rf.SettingsError, match="the model used VecNormalize"):
        rf.Trainer({"env": "CartPole-v1", "init_from": "model.zip"})
    model.save("model.zip", exclude=["_last_original_obs"])
    assert rf.Trainer({"env": "CartPole-v1", "init_from": "model.zip"}).close() is None


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_no_code_in_the_file_runs_and_a_misfit_is_named(tmp_path):
    saved(sb3.PPO, "CartPole-v1")
    with pytest.raises(rf.SettingsError, match=r"init_from: the model in model\.zip does not fit this env"):
        rf.Trainer({"env": "Acrobot-v1", "init_from": "model.zip"})
    with pytest.raises(rf.SettingsError, match="the distribution of action is categorical in that policy"):
        rf.Trainer({"env": "CartPole-v1", "algorithm": "dqn", "init_from": "model.zip"})
    torch.save({"weight": Trap()}, "policy.pth")
    with zipfile.ZipFile("trap.zip", "w") as archive:
        archive.writestr("data", "{}"), archive.write("policy.pth")
    with pytest.raises(rf.SettingsError, match="cannot be read as a model of Stable-Baselines3"):
        rf.Trainer({"env": "CartPole-v1", "init_from": "trap.zip"})
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("settings", "hint"),
    [
        ({"algorithm": {"n_steps": 128}}, "n_steps is algorithm.rollout_length"),
        ({"n_envs": 4}, "n_envs is num_envs"),
        ({"algorithm": {"name": "sac", "ent_coef": "auto"}}, "For 'auto', leave it out"),
        ({"algorithm": {"name": "sac", "entropy_coef": "auto_0.1"}}, "is learned if you leave it out"),
        ({"network": {"net_arch": {"pi": [8], "vf": [8]}}}, "network.critic.hidden=B"),
        ({"network": {"hidden": {"pi": [8], "vf": [8]}}}, "Give `vf` or `qf` as network.critic.hidden"),
    ],
)
def test_its_names_for_settings_get_a_hint(settings, hint):
    with pytest.raises(rf.SettingsError, match=hint):
        rf.Experiment(env="CartPole-v1", **settings)
