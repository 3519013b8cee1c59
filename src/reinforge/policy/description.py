"""Describes a policy's network, for `reinforge check`."""

from reinforge.policy.network import PolicyNetwork
from reinforge.policy.networks.spec import DEFAULT_POLICY, Network

_MASK_PLACES = {
    None: "none found in the observation, in info, or as an action_masks() method",
    "observation": "in the observation",
    "info": "in info",
    "method": "from action_masks()",
}


def _hidden(network: Network) -> str:
    words = []
    if network.body.name != "mlp":
        words.append(network.body.name)
    if network.hidden:
        words += [str(list(network.hidden)), str(network.activation)]
    if network.norm not in (None, "none"):
        words.append(f"{network.norm} norm")
    return ", ".join(words) or "none"


def describe(name: str, policy: PolicyNetwork) -> list[str]:
    """Returns a line for each of the policy's inputs, groups of layers and leaves of the action."""
    spec = policy.spec
    agent = spec.agent
    network = spec.network
    lines = [f"Policy '{name}', with {policy.parameter_count:,} parameters in its actor"]
    if len(spec.agents) > 1 or name != DEFAULT_POLICY:
        lines.append(f"  agents: {', '.join(spec.agents)}")
    encodings = policy.body.encoder.describe()
    inputs = policy.connectors.spaces
    if not spec.vector:
        inputs = inputs | spec.actor_spaces
    lines += [f"  input {key}: {space} -> {encodings[key]}" for key, space in inputs.items()]
    lines += [f"  input {key}: {space} -> the critic only" for key, space in spec.critic_spaces.items()]
    lines.append(f"  connectors: {', '.join(part.name for part in spec.connectors) or 'none'}")
    lines.append(f"  hidden layers after {policy.body.encoder.size} features: {_hidden(network)}")
    if network.critic:
        lines.append(f"  the critic's hidden layers: {_hidden(network.for_critic())}")
    if spec.world_model:
        lines.append(f"  memory: a world model of the size {spec.world_model}, {policy.body.size} wide")
    elif network.memory:
        lines.append(f"  memory: {network.memory.name}, {policy.body.size} wide")
    else:
        lines.append("  memory: none")
    for leaf in agent.action_leaves:
        if network.head:
            source = network.head.name
        else:
            source = spec.distributions[leaf.name].name
        if leaf.name in spec.pointers:
            source += f", a pointer into {spec.pointers[leaf.name].name}"
        if network.autoregressive:
            source += ", autoregressive"
        lines.append(f"  {leaf.name}: {leaf.space} <- {source}")
    mask = _MASK_PLACES[agent.mask]
    if agent.mask:
        mask += f", {agent.mask_size} slots"
    lines.append(f"  action mask: {mask}")
    return lines
