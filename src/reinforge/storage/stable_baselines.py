"""Reads the actor of an MLP policy from a Stable-Baselines3 zip file, without running any code that the file holds."""

import io
import json
import logging
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.parts import Part
from reinforge.policy import Network, NetworkPolicy, PolicySpec
from reinforge.policy.networks.continuous import Gaussian
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import holds_pixels, is_image

logger = logging.getLogger("reinforge")

_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu", "SiLU": "silu", "GELU": "gelu", "LeakyReLU": "leaky_relu"}
# Each kind of policy is known by where its actor's layers are. It has these last layers and this distribution.
_KINDS: dict[str, tuple[tuple[str, ...], Part | None]] = {
    "actor.latent_pi.": (("actor.mu", "actor.log_std"), Part("distribution", "squashed_gaussian")),
    "actor.mu.": ((), Part("distribution", "deterministic")),
    "q_net.q_net.": ((), Part("distribution", "q_values", {"dueling": False, "quantiles": 1})),
    "mlp_extractor.policy_net.": (("action_net",), None),
}
_BESIDE_THE_ACTOR = re.compile(r"critic|\w+_target\.|(mlp_extractor\.)?value_net\.")
_CLONE_IT = "Record its episodes as a dataset, and clone those with `bc`."


def _read(path: Path) -> tuple[dict[str, Any], Tensors]:
    try:
        with zipfile.ZipFile(path) as archive:
            data = json.loads(archive.read("data"))
            # With `weights_only`, PyTorch reads tensors itself and refuses every other object.
            return data, torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
    except (OSError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        cause = str(error).splitlines()[0][:200]
        raise SettingsError(f"{path} cannot be read as a model of Stable-Baselines3: {cause}") from None


def _refuse_others(data: dict[str, Any], weights: Tensors, agent: AgentSpec) -> None:
    if data.get("use_sde"):
        raise SettingsError("the model explores with gSDE, which Reinforge does not have")
    other = next((name for name in weights if re.search("features_extractor|lstm|shared_net|quantile", name)), None)
    if other:
        raise SettingsError(f"only the plain MlpPolicy of Stable-Baselines3 can be read, but the model has {other}")
    space = agent.observation_space
    if isinstance(space, spaces.Dict | spaces.Tuple) or is_image(space):
        raise SettingsError(f"an MlpPolicy of Stable-Baselines3 does not fit the observation space {space}")


def _refuse_own_code(data: dict[str, Any]) -> None:
    """Raises for a class of the user's, which may compute anything, even without weights of its own."""
    module = data.get("policy_class", {}).get("__module__", "stable_baselines3")
    if module.partition(".")[0] not in ("stable_baselines3", "sb3_contrib"):
        raise SettingsError(f"the model's policy is a class from {module}, which is not run. {_CLONE_IT}")
    extractor = str(data.get("policy_kwargs", {}).get("features_extractor_class", "FlattenExtractor"))
    if "FlattenExtractor" not in extractor:
        raise SettingsError(f"the model's features extractor is {extractor}, which is not run. {_CLONE_IT}")


def _refuse_unread(weights: Tensors, prefix: str, layers: list[str], last: tuple[str, ...]) -> None:
    """Raises unless the actor consists of linear layers, with only an activation between them."""
    read = {f"{layer}.{part}" for layer in (*layers, *last) for part in ("weight", "bias")} | {"log_std"}
    unread = [name for name in weights if name not in read and not _BESIDE_THE_ACTOR.match(name)]
    unread += [layer for layer in layers if weights[f"{layer}.weight"].ndim != 2]
    unread += [f"{prefix}{2 * index}" for index, layer in enumerate(layers) if layer != f"{prefix}{2 * index}"]
    if unread:
        raise SettingsError(f"the model's actor has more than linear layers and activations: {unread[0]}. {_CLONE_IT}")


def _refuse_normalized(path: Path, data: dict[str, Any]) -> None:
    """Raises if the model used VecNormalize. Its statistics are a pickle, and without them the model acts otherwise."""
    problem = f"VecNormalize, whose statistics cannot be read. {_CLONE_IT} If it scaled only rewards,"
    # An on-policy model has this entry only under VecNormalize. An off-policy model always has it.
    if "gae_lambda" in data:
        if data.get("_last_original_obs") is not None:
            raise SettingsError(f"the model used {problem} save it with exclude=['_last_original_obs'].")
        return
    for file in (*path.parent.glob("*.pkl"), *path.with_suffix("").glob("*.pkl")):
        if re.search("vec.?norm", file.name.lower()):
            raise SettingsError(f"{file} shows that the model used {problem} move that file away.")
    logger.info(f"{path} does not show whether VecNormalize was used. If it was, the policy will not act as it did.")


def _activation(data: dict[str, Any], default: str) -> str:
    # The settings are pickled if they hold a class, but each is also written out as text.
    written = str(data.get("policy_kwargs", {}).get("activation_fn", ""))
    name = re.sub(r"\W+$", "", written).rpartition(".")[2]
    if name and name not in _ACTIVATIONS:
        raise SettingsError(f"the model's activation is {name}, and Reinforge has only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS.get(name, default)


def _actor_critic_distribution(agent: AgentSpec) -> Part:
    space = agent.action_space
    if isinstance(space, spaces.Box):
        return Part("distribution", "gaussian")
    if isinstance(space, spaces.MultiBinary):
        return Part("distribution", "bernoulli")
    return Part("distribution", "categorical")


def load_stable_baselines(path: Path, agent: AgentSpec) -> NetworkPolicy:
    """Returns a policy that takes the same greedy actions as the model does."""
    data, weights = _read(path)
    _refuse_others(data, weights, agent)
    _refuse_own_code(data)
    _refuse_normalized(path, data)
    prefix = next((kind for kind in _KINDS if any(name.startswith(f"{kind}0.") for name in weights)), None)
    if prefix is None:
        raise SettingsError(f"{path} has no hidden layers of PPO, A2C, DQN, SAC, TD3 or DDPG")
    last, distribution = _KINDS[prefix]
    layers = [name.removesuffix(".weight") for name in weights if re.fullmatch(rf"{prefix}\d+\.weight", name)]
    _refuse_unread(weights, prefix, layers, last)
    hidden = layers
    if not last:
        hidden = layers[:-1]
        last = (layers[-1],)
    network = Network(
        hidden=[len(weights[f"{layer}.bias"]) for layer in hidden],
        activation=_activation(data, "relu" if distribution else "tanh"),
        initialization="pytorch",
        cnn="none",
    )
    distribution = distribution or _actor_critic_distribution(agent)
    own: dict[str, Tensor] = {}
    for part in ("weight", "bias"):
        own |= {f"body.hidden.{2 * index}.{part}": weights[f"{layer}.{part}"] for index, layer in enumerate(hidden)}
        own[f"head.output.{part}"] = torch.cat([weights[f"{layer}.{part}"] for layer in last])
    if holds_pixels(agent.observation_space):
        # It scales only images to [0, 1], and our encoder any bytes.
        own["body.hidden.0.weight"] = 255 * own["body.hidden.0.weight"]
    try:
        policy = NetworkPolicy(PolicySpec(agent=agent, network=network, distributions={"action": distribution}))
        marginal = policy.head.by_leaf["action"]
        if isinstance(marginal, Gaussian):
            # Its Gaussian is over the env's units, and ours over the range from -1 to 1.
            centre = marginal.centre.float()
            radius = marginal.radius.float().clamp(min=1e-12)
            own["head.output.weight"] = own["head.output.weight"] / radius[:, None]
            own["head.output.bias"] = (own["head.output.bias"] - centre) / radius
            own["head.distributions.0.log_std"] = weights["log_std"] - radius.log()
        policy.load_state_dict(own)
    except (RuntimeError, KeyError, AttributeError, ValueError) as error:
        raise SettingsError(
            f"the model in {path} does not fit this env's spaces: {' '.join(str(error).split())}"
        ) from None
    return policy
