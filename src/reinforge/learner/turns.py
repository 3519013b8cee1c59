"""Gradient steps on many minibatches in one native call."""

from collections.abc import Callable, Collection, Sequence

from reinforge.capture.named import CapturedDictFunction, Tensors
from reinforge.core.errors import SettingsError
from reinforge.learner.minimizer import Minimizer
from reinforge.learner.stacks import Stack


class Turns:
    """Lets several minimizers each take a step on every minibatch.

    Their steps are captured as one function, so that threads can work on parts of different steps at once.
    """

    def __init__(
        self, capture: Callable[..., CapturedDictFunction], minimizers: Sequence[Minimizer], priorities: str | None
    ) -> None:
        self._minimizers = minimizers
        self._priorities = priorities
        self._together: CapturedDictFunction | None = None
        if all(minimizer.is_one_tape for minimizer in minimizers):
            name = " and ".join(minimizer.label for minimizer in minimizers)
            reads = [part for minimizer in minimizers for part in minimizer.reads]
            self._together = capture(self._steps, name, True, reads)
            for minimizer in minimizers:
                minimizer.recordings.append(self._together)

    def _steps(self, minibatch: Tensors) -> Tensors:
        outputs = {}
        for number, minimizer in enumerate(self._minimizers):
            own = minibatch
            if minimizer is not self._minimizers[-1]:
                # A loss may change its minibatch in place. A tape drops the copies that turn out to be needless.
                own = {name: column.clone() for name, column in minibatch.items()}
            results = minimizer.whole_step(own)
            outputs[f"numbers/{number}"] = results["numbers"]
            outputs[f"grad_norm/{number}"] = results["grad_norm"]
            if number == 0 and self._priorities:
                outputs["errors"] = results[self._checked_priorities(results)]
        return outputs

    def _checked_priorities(self, results: Collection[str]) -> str:
        if self._priorities is None or self._priorities not in results:
            raise SettingsError(f"algorithm: the loss has no result '{self._priorities}' with an error for each step")
        return self._priorities

    def take(self, stack: Stack) -> int:
        """Learns from the minibatches in their order, and returns their number."""
        # If one step cannot be captured, the others still can by themselves.
        if self._together is None or self._together.engine == "eager" or not len(stack):
            self._take_one_by_one(stack)
            return len(stack)
        for minimizer in self._minimizers:
            minimizer.prepare()
        outputs = self._together.scan(stack.columns)
        for number, minimizer in enumerate(self._minimizers):
            minimizer.note(outputs[f"numbers/{number}"], outputs[f"grad_norm/{number}"])
        if stack.learned and self._priorities:
            for learned, errors in zip(stack.learned, outputs["errors"], strict=True):
                learned(errors)
        return len(stack)

    def _take_one_by_one(self, stack: Stack) -> None:
        for minibatch in stack:
            results, *_ = [minimizer(minibatch) for minimizer in self._minimizers]
            if minibatch.learned and self._priorities:
                minibatch.learned(results[self._checked_priorities(results)])
