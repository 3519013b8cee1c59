"""The runner for simulators that call the trainer, each at its own pace."""

from reinforge.collect.runner import Runner


class ExternalRunner(Runner):
    """A rollout has as many steps as if all envs took part, however they are spread over the simulators."""

    def _advance(self, most: int) -> tuple[int, int]:
        steps = 0
        while steps < most * self.env.num_envs:
            steps += self._step()
        return most, steps
