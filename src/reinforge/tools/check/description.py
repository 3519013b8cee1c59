"""Describes the policy that training would build."""

from reinforge.language.policy import LanguagePolicy
from reinforge.multiagent.policy_map import DEFAULT_POLICY
from reinforge.policy import Network, Policy
from reinforge.training.plan.advice import count_parameters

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


def _language_model(policy: LanguagePolicy) -> list[str]:
    model, trained = policy.settings, sum(it.numel() for it in policy.saved_parameters)
    return [
        f"Language model {model.name}, with {count_parameters(policy):,} parameters, of which {trained:,} are trained",
        f"  chat template: {'yes' if policy.tokenizer.chat_template else 'none, so each text follows the one before'}",
        f"  tokens: at most {model.max_new_tokens:,} in an action, and {model.max_context:,} in an episode",
    ]


def describe(name: str, policy: Policy) -> list[str]:
    if isinstance(policy, LanguagePolicy):
        return _language_model(policy)
    spec, agent, network = policy.spec, policy.spec.agent, policy.spec.network
    lines = [f"Policy '{name}', with {count_parameters(policy):,} parameters in its actor"]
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
