"""Lets an exported policy's pointers pick from longer lists than it was trained on, as the actor's do."""

from itertools import takewhile

import torch
from torch import Tensor, nn

from reinforge.capture.named import Tensors
from reinforge.core.limits import ITEMS
from reinforge.policy import NetworkPolicy
from reinforge.policy.resizing import at_sizes, set_sizes
from reinforge.spaces.mask_forms import element_counts

GUARD = "more_items_than_choices"


class AnyLength(nn.Module):
    """Gives each pointer into a Sequence or Graph as many choices as that may ever have items.

    It cannot if `previous_action` or the form of the mask depends on their number. The file then fails for more items.
    """

    more_items_than_choices: Tensor

    def __init__(self, policy: NetworkPolicy) -> None:
        super().__init__()
        spec = policy.spec
        self._targets = {leaf: target for leaf, target in spec.pointers.items() if target.is_ragged}
        self._sizes = set_sizes(spec, spec.agent)
        has_fixed_mask = spec.agent.mask and (len(self._targets) > 1 or spec.agent.dependent_masks)
        sees_actions = any(part.name == "previous_action" for part in spec.connectors)
        can_grow = bool(self._targets) and not has_fixed_mask and not sees_actions
        self.policy = policy
        self.has_open_mask = can_grow and bool(spec.agent.mask)
        """Whether the mask's part for the pointer may have any length."""
        if self.has_open_mask:
            earlier = takewhile(lambda leaf: leaf.name not in self._targets, spec.agent.action_leaves)
            self._mask_before = sum(sum(element_counts(leaf.space)) for leaf in earlier)
            (target,) = self._targets.values()
            self._mask_after = spec.agent.mask_size - self._mask_before - self._sizes[target.name]
        if can_grow:
            for target in self._targets.values():
                self._sizes[target.name] = max(self._sizes[target.name], ITEMS[target.kind])
            self.policy = at_sizes(policy, self._sizes)
        self.register_buffer(GUARD, torch.zeros(1, dtype=torch.long))

    def padded_mask(self, mask: Tensor) -> Tensor:
        """Makes the pointer's further choices illegal. The shapes are [batch, entries]."""
        end = mask.shape[1] - self._mask_after
        wanted = self.policy.spec.agent.mask_size - self._mask_after
        padded = torch.cat([mask[:, :end], mask.new_zeros(mask.shape[0], wanted)], 1)
        return torch.cat([padded[:, :wanted], mask[:, end:]], 1)

    def guards(self, inputs: Tensors) -> Tensors:
        """Returns zeros [batch] to add to each pointer's action. Computing them fails if an item has no choice.

        ONNX has no assertion, but reading beyond the end of a tensor is an error.
        """
        found = {}
        for leaf, target in self._targets.items():
            exists = inputs[str(target.exists)]
            places = torch.arange(exists.shape[1])
            is_beyond = places >= self._sizes[target.name]
            if self.has_open_mask:
                is_beyond = is_beyond | (places >= inputs["mask"].shape[1] - self._mask_before - self._mask_after)
            found[leaf] = self.more_items_than_choices.index_select(0, (exists & is_beyond).long().sum(1))
        return found
