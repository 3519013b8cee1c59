"""The adapter over envs in worker processes, which are replaced when they fail."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from reinforge.capture.tape import Tape
from reinforge.capture.threads import end_idle_threads
from reinforge.core.errors import EnvError
from reinforge.core.seeding import derive_seed
from reinforge.envs.adapter import Rows, StepResult, split_evenly
from reinforge.envs.errors import NeedsThisProcess, start_error
from reinforge.envs.lasting import Kept
from reinforge.envs.process.costs import sending_pays
from reinforge.envs.process.host import LocalWorker, Started
from reinforge.envs.process.restarts import TIMEOUTS_TO_REPLAY, Restarts
from reinforge.envs.process.worker import Worker, WorkerFailure
from reinforge.envs.source import EnvSource
from reinforge.envs.unroll import Segment, UnrollingAdapter, Wiring, join
from reinforge.spaces import ObservationReader
from reinforge.spaces.leaves import Array, Arrays, concatenate

logger = logging.getLogger("reinforge")

# The time allowed for importing and making the envs, in addition to the timeout.
_SECONDS_TO_START = 120


class WorkerEnvs(UnrollingAdapter):
    """An adapter that spreads its envs over worker processes.

    Each worker has a range of envs. Their rows are joined in that order, so the result is the same as in one process.
    """

    def __init__(
        self,
        source: EnvSource,
        env_indices: range,
        seed: int,
        workers: int,
        timeout: float,
        restarts: Restarts,
        idle: list[Worker] | None = None,
        local: bool = False,
    ) -> None:
        """Starts the workers.

        If `idle` is given, workers are taken from it when possible and returned to it on `close`. With `local`, this
        process does the first worker's job itself.
        """
        self._idle = idle
        self._local = local
        self._source = source.portable()
        self._seed = seed
        self._timeout = timeout
        self._restarts = restarts
        self._ranges = split_evenly(len(env_indices), workers, env_indices.start)
        self._workers: dict[int, Worker | LocalWorker] = {}
        self._steps_since_failure = math.inf
        self._kept = [Kept() for _ in self._ranges]
        self._parts: Sequence[StepResult] = ()
        self._ready: list[Rows | None] = []
        try:
            for index in range(workers):
                self._spawn(index, seed)
            opened = self._opened()
            if opened[0].info.is_one_batch:
                raise NeedsThisProcess(
                    "workers: the env steps a whole batch itself, as a vector env or a TensorEnv does. Leave it out."
                )
        except BaseException:
            self.close(gently=False)
            raise
        # Whatever the envs share stays within their workers.
        self.info = replace(opened[0].info, num_envs=len(env_indices), may_share_state=False)
        self.readers = [ObservationReader(spec) for spec in self.groups]
        self._first = self._join([answer.first for answer in opened])

    def _spawn(self, index: int, seed: int) -> Worker | LocalWorker:
        own = self._ranges[index]
        worker: Worker | LocalWorker
        if self._local and index == 0:
            worker = LocalWorker()
        elif self._idle:
            worker = self._idle.pop()
        else:
            worker = Worker()
        self._workers[index] = worker
        worker.open(partial(self._source.open, len(own), seed, own.start), derive_seed(seed, "worker", index))
        return worker

    def _opened(self) -> list[Started]:
        answers = self._answers(self._timeout + _SECONDS_TO_START)
        failures = [f"a worker could not start: {answer}" for answer in answers if isinstance(answer, WorkerFailure)]
        if failures:
            raise start_error(failures, len(answers))
        return answers

    def _replace(self, index: int, cause: WorkerFailure) -> StepResult:
        own = self._ranges[index]
        limit = self._timeout + _SECONDS_TO_START
        self._steps_since_failure = 0
        while True:
            self._workers.pop(index).close(gently=False)
            self._restarts.spend(f"worker {index} (envs {own.start} to {own[-1]})", str(cause))
            worker = self._spawn(index, derive_seed(self._seed, "restart", self._restarts.total))
            try:
                worker.answer(limit)
                worker.ask("configure", self._source.attributes)
                worker.answer(limit)
                worker.ask("start_anew", self._kept[index], 0)
                first: StepResult = worker.answer(limit)
            except WorkerFailure as failure:
                cause = failure
            else:
                return first._replace(lost=own)

    def _call(self, method: str, arguments: Sequence[tuple[Any, ...]], seconds: float) -> list[Any]:
        for index, own in enumerate(arguments):
            self._workers[index].ask(method, *own)
        return self._answers(seconds)

    def _answers(self, seconds: float) -> list[Any]:
        """Returns each worker's answer, or its `WorkerFailure`."""
        answers: list[Any] = []
        for index in range(len(self._ranges)):
            try:
                answers.append(self._workers[index].answer(seconds))
            except Exception as error:
                answers.append(error)
        # Errors are raised only now, so that no worker is left with an unread answer.
        for answer in answers:
            if isinstance(answer, Exception) and not isinstance(answer, WorkerFailure):
                raise answer
        return answers

    def _join_or_replace(self, answers: Sequence[Any]) -> StepResult:
        """Joins the workers' results, after replacing each worker that failed."""
        parts = []
        for index, answer in enumerate(answers):
            if isinstance(answer, WorkerFailure):
                parts.append(self._replace(index, answer))
            else:
                parts.append(answer)
        return self._join(parts)

    def start(self) -> StepResult:
        return self._first

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        shards: list[list[list[Array]]] = [[] for _ in self._parts]
        for group, batch in enumerate(actions):
            start = 0
            for shard, part in zip(shards, self._parts, strict=True):
                rows = part.ready[group]
                count = len(rows.slot) if rows else 0
                if count:
                    shard.append([leaf[start : start + count] for leaf in batch])
                else:
                    shard.append([])
                start += count
        self._steps_since_failure += 1
        return self._join_or_replace(self._call("step", [(shard,) for shard in shards], self._timeout))

    def next_round(self, number: int) -> StepResult:
        return self._join_or_replace(self._call("next_round", [(number,)] * len(self._ranges), self._timeout))

    def steps_to_unroll(self, tape: Tape, most: int) -> int:
        # A worker that fails loses all the steps that it has not sent, so envs that fail often get short unrolls.
        steps = int(min(most, self._steps_since_failure / 4))
        return steps if sending_pays(tape, steps) else 0

    def unroll(self, tape: Tape, wiring: Wiring, state: Arrays, steps: int) -> tuple[Segment | None, StepResult]:
        first = self._ranges[0].start
        requests = []
        for envs in self._ranges:
            own = slice(envs.start - first, envs.stop - first)
            own_state = {name: values[own] for name, values in state.items()}
            requests.append((tape.portable, wiring, own_state, steps, own))
        end_idle_threads()
        answers = self._call("unroll", requests, self._timeout)
        self._steps_since_failure += steps
        results = [answer if isinstance(answer, WorkerFailure) else answer.result for answer in answers]
        result = self._join_or_replace(results)
        finished = [answer for answer in answers if not isinstance(answer, WorkerFailure)]
        if not finished:
            return None, result
        tape.take_state(finished[0].changed)
        return join([answer.segment for answer in finished]), result

    def _join(self, parts: Sequence[StepResult]) -> StepResult:
        """Joins the workers' results. Slot s of worker i, among n workers, becomes the slot s * n + i."""
        self._parts = parts
        count = len(parts)

        def joined(pieces: list[tuple[int, Rows]]) -> Rows:
            slots = np.concatenate([rows.slot * count + index for index, rows in pieces])
            return Rows(slots, concatenate([rows.columns for _, rows in pieces]))

        ready: list[Rows | None] = []
        finished = []
        for group in range(len(self.readers)):
            waiting = []
            final = []
            for index, part in enumerate(parts):
                own = part.ready[group]
                if own:
                    waiting.append((index, own))
                for ended_group, ended in part.finished:
                    if ended_group == group:
                        final.append((index, ended))
            rows = joined(waiting) if waiting else None
            before = self._ready[group] if self._ready else None
            if rows and before and np.array_equal(rows.slot, before.slot):
                # Passing the same array object tells the runner that it can reuse its routing of agents to policies.
                rows = rows._replace(slot=before.slot)
            ready.append(rows)
            if final:
                finished.append((group, joined(final)))
        self._ready = ready
        return StepResult(
            ready,
            sum(part.steps for part in parts),
            finished,
            [episode for part in parts for episode in part.episodes],
            [agent._replace(slot=agent.slot * count + at) for at, part in enumerate(parts) for agent in part.joined],
            [env_index for part in parts for env_index in part.lost],
        )

    def _configure(self, attributes: Mapping[str, Any]) -> None:
        answers = self._call("configure", [(dict(attributes),)] * len(self._ranges), self._timeout)
        for index, answer in enumerate(answers):
            # A worker that has died is replaced at its next step.
            if isinstance(answer, WorkerFailure) and self._workers[index].is_alive:
                raise EnvError(f"setting {', '.join(attributes)} raised in worker {index}: {answer}")
        self._source = replace(self._source, attributes={**self._source.attributes, **attributes})
        for kept in self._kept:
            kept.newer |= attributes

    def remembers_episodes(self) -> bool:
        self._workers[0].ask("remembers_episodes")
        try:
            return bool(self._workers[0].answer(self._timeout + _SECONDS_TO_START))
        except WorkerFailure:
            return True

    def lasting_state(self) -> list[Any]:
        """Returns each worker's `Kept`, since one that missed the last checkpoint goes on from an earlier one."""
        return [kept.state_dict() for kept in self._kept]

    def start_anew(self, kept: Kept, clock: int) -> StepResult:
        if kept.lasting:
            self._kept = [Kept.of(own, self._source.attributes) for own in kept.lasting]
        for own in self._kept:
            own.newer |= kept.newer
        requests = [(own, clock) for own in self._kept]
        return self._join_or_replace(self._call("start_anew", requests, self._timeout + _SECONDS_TO_START))

    def state_dict(self) -> dict[str, Any]:
        answers = self._call("state_dict", [()] * len(self._ranges), self._timeout + _SECONDS_TO_START)
        for index, answer in enumerate(answers):
            if isinstance(answer, WorkerFailure):
                logger.warning(f"The episodes of worker {index} are not saved, and start anew on resuming: {answer}")
                answers[index] = None
            else:
                self._kept[index] = Kept(answer.pop("lasting"))
        return {"workers": answers, "lasting": self.lasting_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        self._kept = [Kept.of(own, self._source.attributes) for own in state["lasting"]]
        unsaved = []
        for index, own in enumerate(state["workers"]):
            kept = self._kept[index]
            if own is None:
                unsaved.append(index)
                self._workers[index].ask("start_anew", kept, self._restarts.total)
            else:
                self._workers[index].ask("load_state_dict", own | {"lasting": kept.lasting})
        answers = self._answers(TIMEOUTS_TO_REPLAY * self._timeout)
        for index in unsaved:
            if not isinstance(answers[index], WorkerFailure):
                answers[index] = answers[index]._replace(lost=self._ranges[index])
        return self._join_or_replace(answers)

    def close(self, gently: bool = True) -> None:
        try:
            is_any_busy = any(worker.is_busy for worker in self._workers.values())
            all_idle = len(self._workers) == len(self._ranges) and not is_any_busy
            if gently and all_idle and self._idle is not None:
                for answer in self._call("close", [()] * len(self._ranges), self._timeout):
                    if isinstance(answer, WorkerFailure):
                        raise EnvError(f"closing the env failed in a worker: {answer}")
                self._idle += cast(list[Worker], [self._workers.pop(index) for index in range(len(self._ranges))])
        finally:
            while self._workers:
                self._workers.popitem()[1].close(gently)
