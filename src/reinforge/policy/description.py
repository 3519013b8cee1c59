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
    words = [network.body.name] * (network.body.name != "mlp")
    words += [str(list(network.hidden)), str(network.activation)] if network.hidden else []
    return ", ".join([*words, *[f"{network.norm} norm"] * (network.norm not in (None, "none"))]) or "none"


def describe(name: str, policy: PolicyNetwork) -> list[str]:
    spec, agent, network = policy.spec, policy.spec.agent, policy.spec.network
    lines = [f"Policy '{name}', with {policy.parameter_count:,} parameters in its actor"]
    if len(spec.agents) > 1 or name != DEFAULT_POLICY:
        lines.append(f"  agents: {', '.join(spec.agents)}")
    encodings = policy.body.encoder.describe()
    inputs = policy.connectors.spaces | ({} if spec.vector else spec.actor_spaces)
    lines += [f"  input {key}: {space} -> {encodings[key]}" for key, space in inputs.items()]
    lines += [f"  input {key}: {space} -> the critic only" for key, space in spec.critic_spaces.items()]
    lines.append(f"  connectors: {', '.join(part.name for part in spec.connectors) or 'none'}")
    lines.append(f"  hidden layers after {policy.body.encoder.size} features: {_hidden(network)}")
    if network.critic:
        lines.append(f"  the critic's hidden layers: {_hidden(network.for_critic())}")
    lines.append(f"  memory: {network.memory.name + f', {policy.body.size} wide' if network.memory else 'none'}")
    for leaf in agent.action_leaves:
        source = network.head.name if network.head else spec.distributions[leaf.name].name
        source += f", a pointer into {spec.pointers[leaf.name].name}" if leaf.name in spec.pointers else ""
        lines.append(f"  {leaf.name}: {leaf.space} <- {source}{', autoregressive' * network.autoregressive}")
    lines.append(f"  action mask: {_MASK_PLACES[agent.mask]}" + (f", {agent.mask_size} slots" if agent.mask else ""))
    return lines
