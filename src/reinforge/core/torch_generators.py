"""PyTorch's global random generators. `torch.manual_seed`, which some envs call, seeds those of the GPUs too."""

import sys
from typing import Any


def torch_generators() -> list[Any]:
    """Returns the CPU's generator and then each GPU's. It neither imports PyTorch nor starts CUDA."""
    # Workers start without PyTorch. If nobody has imported it, nothing draws from it.
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    if torch.cuda.is_initialized():
        return [torch.default_generator, *torch.cuda.default_generators]
    return [torch.default_generator]


class OwnTorchStates:
    """A private state for each of PyTorch's global generators, which starts from the seed."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._own: list[Any] = []
        self._displaced: list[tuple[Any, Any]] = []

    def install(self) -> None:
        """Gives the generators these states. Called again, it does so for those that CUDA has added since."""
        for generator in torch_generators()[len(self._displaced) :]:
            self._displaced.append((generator, generator.get_state()))
            if self._own:
                generator.set_state(self._own.pop(0))
            else:
                generator.manual_seed(self._seed)

    def withdraw(self) -> None:
        """Gives the generators back the states that `install` found."""
        self._own = [generator.get_state() for generator, _ in self._displaced]
        for generator, state in self._displaced:
            generator.set_state(state)
        self._displaced = []
