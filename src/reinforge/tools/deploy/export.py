"""Exports the whole actor, with its preprocessing and memory, as one ONNX file."""

import json
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.capture import Noise
from reinforge.capture.named import Tensors
from reinforge.core.errors import ReinforgeError, SettingsError
from reinforge.core.extras import need
from reinforge.language.export import export_language_model
from reinforge.language.policy import LanguagePolicy
from reinforge.policy import Actor, NetworkPolicy
from reinforge.policy.acting import Acting
from reinforge.policy.exploration import Greedy
from reinforge.policy.forms import OneAgent, form_for
from reinforge.policy.network_stepper import NetworkStepper
from reinforge.policy.networks.team import PRESENT
from reinforge.spaces.json_form import space_to_json
from reinforge.spaces.leaves import Arrays, Items, child_name, has_ragged_column, item_space
from reinforge.spaces.ragged import all_padded, stacked
from reinforge.spaces.values import pick
from reinforge.storage.files import replace_bytes
from reinforge.storage.loading import load, refuse_beyond_limits
from reinforge.tools.deploy.episodes import trial_episode
from reinforge.tools.deploy.pointers import GUARD, AnyLength

logger = logging.getLogger("reinforge")

_START = "episode_start"
_TOLERANCE = 1e-4
_MEANINGS = {
    "observation": "as the env gives it",
    "action_mask": "true for each legal value, in the order of the action space; a dependent mask row by row",
    "reward": "the reward since the agent's last action",
    _START: "true at an episode's first step, where state and reward are ignored",
    PRESENT: "true for each member of the team that acts",
    "state": "the next_state output of the step before; zeros will do at an episode's start",
    "action": "the greedy action, as the env takes it",
    "next_state": "for the next step's state input",
}


class _OneStep(nn.Module):
    """One greedy acting step as a module, with the input and output names that the ONNX file has."""

    def __init__(self, policy: NetworkPolicy) -> None:
        super().__init__()
        self.policy = policy
        self.any_length = AnyLength(policy)
        self._acting = Acting(self.any_length.policy, Greedy(), Noise(0))
        acting = Acting(policy, Greedy(), Noise(0))
        public = {"mask": "action_mask"} | {name: f"state/{name}" for name in acting.initial_state}
        # A team's file has one row for each of its members.
        self.rows = policy.team.members if policy.team else 2
        self.example = {public.get(name, name): value for name, value in acting.blank_inputs(self.rows).items()}
        if acting.initial_state or policy.connectors.reads_reward:
            self.example[_START] = torch.ones(self.rows, dtype=torch.bool)
        self.item_axes = {
            name: len(space.axes)
            for name, space in policy.spec.actor_spaces.items()
            if isinstance(space, Items) and has_ragged_column(space)
        }
        """The number of item axes of each ragged input, which follow the batch axis and may have any size."""
        if self.any_length.has_open_mask:
            self.item_axes["action_mask"] = 1
        self._private = {outer: inner for inner, outer in public.items()}
        self.output_names = [*policy.head.by_leaf, *(f"next_state/{name}" for name in acting.initial_state)]

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        inputs = {self._private.get(name, name): value for name, value in zip(self.example, tensors, strict=True)}
        fresh = dict(self._acting.initial_state)
        if "reward" in inputs:
            fresh["reward"] = torch.tensor(0.0)
        for name, initial in fresh.items():
            start = inputs[_START].reshape(-1, *[1] * initial.ndim)
            given = inputs[name]
            # ONNX Runtime has no `Where` for booleans.
            if given.dtype == torch.bool:
                inputs[name] = (start & initial) | (~start & given)
            else:
                inputs[name] = torch.where(start, initial, given)
        guards = self.any_length.guards(inputs)
        if self.any_length.has_open_mask:
            inputs["mask"] = self.any_length.padded_mask(inputs["mask"])
        outputs: Tensors = self._acting(inputs)
        outputs |= {f"env/{leaf}": outputs[f"env/{leaf}"] + zeros for leaf, zeros in guards.items()}
        actions = []
        for leaf in self.policy.spec.agent.action_leaves:
            dtype = torch.from_numpy(np.zeros(0, leaf.dtype)).dtype
            actions.append(outputs[f"env/{leaf.name}"].to(dtype))
        return *actions, *(outputs[f"next/{name}"] for name in self._acting.initial_state)

    def description(self) -> dict[str, Any]:
        """Returns the file's metadata, with the shape, type and meaning of each input and output."""
        with torch.no_grad():
            outputs = dict(zip(self.output_names, self(list(self.example.values())), strict=True))
        agent = self.policy.spec.agent
        leaves = *agent.observation_leaves, *agent.action_leaves
        spaces = {leaf.name: space_to_json(item_space(leaf.space)) for leaf in leaves}
        words = {}
        if agent.columns:
            for part in ("observation", "action"):
                for column in getattr(agent.columns, part):
                    if column.words:
                        words[part if part in spaces else child_name(part, column.name)] = column.words
        batch = self.rows if self.policy.team else "batch"

        def described(name: str, tensor: Tensor) -> dict[str, Any]:
            axes = self.item_axes.get(name, 0)
            entry: dict[str, Any] = {
                "shape": [batch, *["items"] * axes, *tensor.shape[1 + axes :]],
                "dtype": tensor.numpy().dtype.name,
                "meaning": _MEANINGS[name.partition("/")[0]],
            }
            if name in spaces:
                entry["space"] = spaces[name]
            if name in words:
                entry["words"] = words[name]
            return entry

        description: dict[str, Any] = {
            "inputs": {name: described(name, tensor) for name, tensor in self.example.items()},
            "outputs": {name: described(name, tensor) for name, tensor in outputs.items()},
        }
        if agent.columns:
            description["columns"] = agent.columns.model_dump()
        if self.policy.team:
            description["team"] = list(self.policy.spec.agents)
        return description


def _translate(step: _OneStep) -> bytes:
    batch: Any
    if step.policy.team:
        batch = torch.export.Dim.STATIC
    else:
        batch = torch.export.Dim("batch")
    axes = []
    for name in step.example:
        items = [torch.export.Dim.DYNAMIC] * step.item_axes.get(name, 0)
        axes.append(dict(enumerate([batch, *items])))
    levels = {name: logging.getLogger(name).level for name in ("torch.onnx", "onnxscript", "onnx_ir")}
    try:
        with warnings.catch_warnings(action="ignore"):
            for name in levels:
                logging.getLogger(name).setLevel(logging.ERROR)
            program = torch.onnx.export(
                step.eval(),
                (list(step.example.values()),),
                input_names=list(step.example),
                output_names=step.output_names,
                dynamic_shapes=(axes,),
                verbose=False,
            )
    except Exception as error:
        raise ReinforgeError(f"the policy cannot be written as ONNX: {str(error.__cause__ or error)[:500]}") from error
    finally:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
    assert program is not None
    model = program.model_proto
    # The exporter stores each node's source line, which would leak this machine's paths.
    for node in model.graph.node:
        del node.metadata_props[:]
        if any(GUARD in name for name in node.input):
            # ONNX Runtime's error names the node.
            node.name = f"{GUARD}/{node.name}"
    model.metadata_props.add(key="reinforge", value=json.dumps(step.description()))
    return bytes(model.SerializeToString())


def _actions_of(actor: Actor, policy: NetworkPolicy, rows: list[Arrays]) -> list[Any]:
    agent = policy.spec.agent
    observations = [agent.observation_from(row) for row in rows]
    rewards = [float(row["reward"]) for row in rows]
    infos = [{"action_mask": row["mask"]} if agent.mask else None for row in rows]
    if not policy.team:
        return [actor.act(observations[0], rewards[0], infos[0])]

    def by_member(values: list[Any]) -> dict[str, Any]:
        return dict(zip(policy.spec.agents, values, strict=True))

    return list(actor.act(by_member(observations), by_member(rewards), by_member(infos)).values())


def _largest_difference(runtime: Any, model: bytes, step: _OneStep, rows: list[Arrays]) -> float:
    """Returns the largest difference between the actions of the ONNX model and of the actor, over the rows.

    Each keeps its own memory. The difference is relative for continuous actions larger than 1.
    """
    session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
    policy = step.policy
    # The file takes and gives a dataset's words as their indices.
    if policy.team:
        form = form_for(policy.spec, None)
    else:
        form = OneAgent(in_words=False)
    actor = Actor(NetworkStepper(policy, form, explore=False, noise=Noise(0), values=False))
    largest = 0.0
    count = step.rows if policy.team else 1
    feed = {name: example.numpy()[:count] for name, example in step.example.items()}
    for index in range(len(rows)):
        # The members of a team each get another of the rows.
        own = [rows[(index + member) % len(rows)] for member in range(count)]
        names = own[0].keys() & {*feed, "mask"}
        known = all_padded({name: stacked([row[name] for row in own], name in step.item_axes) for name in names})
        known |= {"action_mask": known.get("mask"), _START: np.full(count, index == 0)}
        feed |= {name: np.asarray(known[name], blank.dtype) for name, blank in feed.items() if name in known}
        outputs = dict(zip(step.output_names, session.run(step.output_names, feed), strict=True))
        feed |= {name.removeprefix("next_"): value for name, value in outputs.items() if name.startswith("next_state/")}
        actions = _actions_of(actor, policy, own)
        for leaf in policy.spec.agent.action_leaves:
            wanted = np.array([pick(action, leaf.path) for action in actions], np.float64)
            error = np.abs(outputs[leaf.name] - wanted)
            if leaf.dtype.kind == "f":
                error = error / np.maximum(np.abs(wanted), 1)
            largest = max(largest, float(np.nan_to_num(error, nan=np.inf).max()))
    return largest


def export(
    path: str | Path,
    file: str | Path,
    name: str | None = None,
    *,
    checkpoint: str | int | None = None,
    trust_code: bool = False,
) -> None:
    """Writes a run's greedy actor as an ONNX file, after checking over an episode that the two act alike.

    A language model is written as a folder that Transformers loads.
    """
    refuse_beyond_limits(path, checkpoint)
    policy = load(path, name, checkpoint=checkpoint, trust_code=trust_code)
    if isinstance(policy, LanguagePolicy):
        export_language_model(policy, Path(file))
        return
    assert isinstance(policy, NetworkPolicy)
    if Path(file).is_dir():
        raise SettingsError(f"{file} is a folder. Name the ONNX file to write.")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = need("onnxruntime", "onnx", "export")
    need("onnxscript", "onnx", "export")
    step = _OneStep(policy)
    model = _translate(step)
    rows, origin = trial_episode(Path(path), policy, trust_code)
    try:
        difference = _largest_difference(runtime, model, step, rows)
    except Exception as error:
        raise ReinforgeError(f"ONNX Runtime cannot run the exported policy: {error}") from None
    if difference > _TOLERANCE:
        raise ReinforgeError(
            f"the exported policy is {difference:.3g} off the actor on {origin}, so it was not written."
        )
    replace_bytes(Path(file), model)
    logger.info(f"Wrote {file}. Over {origin} ({len(rows)} steps) it is within {difference:.1g} of the actor.")
