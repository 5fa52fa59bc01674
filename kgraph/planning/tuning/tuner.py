"""Measuring the candidates of problems into a database."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from kgraph.errors import ArgumentError
from kgraph.planning.problems import Problem
from kgraph.planning.tuning import subjects
from kgraph.planning.tuning.child import Message
from kgraph.planning.tuning.database import SIMULATOR, Database, File, Hardware, Trial, fastest, key_of
from kgraph.planning.tuning.lanes import Lane, cluster_lanes, local_lanes
from kgraph.planning.tuning.ranker import Ranker
from kgraph.planning.tuning.sampling import shortlist

_SAMPLES, _RETIMING_SAMPLES = 7, 30
_FINALISTS = 4
_RANKER_PICKS = 3
_BATCH = 64  # trials of one kernel that go to one child; more would leave the others idle at the end
_HANGS_ALLOWED = 2  # in a batch, since every child waits while one hangs on the GPU
_GPU_GRACE, _GPU_SLOWDOWN = 5, 20  # a GPU trial may take these seconds, and so many times its estimate


class _Task(NamedTuple):
    problem: Problem
    kernel: str
    request: Message
    first_seconds: float | None  # where it is being timed again


def tune(
    problems: Problem | Iterable[Problem],
    database: File,
    candidates: int = 40,
    *,
    device: str = "gpu",
    jobs: int | None = None,
    scheduler: str | None = None,
    ranker: Ranker | None = None,
    timeout: float = 60,
    retry: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> dict[Problem, list[Trial]]:
    """Measure what the database lacks, and give each problem's trials, the fastest first and failures last.

    `device` is "gpu" or "simulator". `jobs` children share it, here or on each worker of a Dask `scheduler`.
    A `ranker`'s first picks are measured too. With `retry`, so are candidates that failed before.
    """
    asked = list(problems) if isinstance(problems, Iterable) else [problems]
    wanted = list(dict.fromkeys(map(subjects.tunable, asked)))
    _check_options(candidates, device, jobs, timeout, ranker)
    opened = cluster_lanes(device, jobs, scheduler) if scheduler else local_lanes(device, jobs)
    with opened as lanes:
        hardware = Hardware(**lanes[0].hardware())
        spaces = {problem: subjects.space(problem, hardware) for problem in wanted}

        def task(problem: Problem, place: int, first_seconds: float | None = None) -> _Task:
            kernel, estimate = spaces[problem].ids[place], float(spaces[problem].columns["seconds"][place])
            samples = _RETIMING_SAMPLES if first_seconds else _SAMPLES
            running = timeout if device == SIMULATOR else min(timeout, _GPU_GRACE) + _GPU_SLOWDOWN * samples * estimate
            request = {"hardware": vars(hardware), "problem": key_of(problem), "kernel": kernel, "samples": samples}
            return _Task(
                problem, kernel, request | {"limits": {"building": timeout, "running": running}}, first_seconds
            )

        def untried(problem: Problem, trials: Mapping[str, Trial]) -> Iterator[_Task]:
            space = spaces[problem]
            kernels = list(map(subjects.kernel_name, space.ids))
            places = shortlist(kernels, space.columns["seconds"], subjects.traits(space), candidates, seed)
            if ranker:
                ranker.check(hardware)
                predicted = ranker.predict(subjects.features(problem, space, hardware))
                places += predicted.argsort(kind="stable")[:_RANKER_PICKS].tolist()
            for place in dict.fromkeys(places):
                known = trials.get(space.ids[place])
                if known is None or (retry and known.failure is not None):
                    yield task(problem, place)

        def finalists(problem: Problem, trials: Mapping[str, Trial]) -> Iterator[_Task]:
            ids = spaces[problem].ids
            for trial in _to_time_again([trials[kernel] for kernel in ids if kernel in trials]):
                yield task(problem, ids.index(trial.kernel), trial.first_seconds)

        with Database(database, create=True) as store:

            def measure(title: str, choose: Callable[[Problem, Mapping[str, Trial]], Iterator[_Task]]) -> bool:
                known = store.trials(hardware)
                tasks = [task for problem in wanted for task in choose(problem, known.get(problem, {}))]
                with _bar(title, len(tasks), progress) as advance, closing(_outcomes(tasks, lanes)) as outcomes:
                    for done, trial in outcomes:
                        store.record(hardware, done.problem, trial)
                        advance(trial)
                return bool(tasks)

            measure("measuring", untried)
            while measure("timing the best again", finalists):
                pass
            results = store.trials(hardware)
    return {problem: sorted(results[problem].values(), key=lambda trial: trial.seconds) for problem in wanted}


def _check_options(candidates: int, device: str, jobs: int | None, timeout: float, ranker: Ranker | None) -> None:
    if device not in ("gpu", SIMULATOR):
        raise ArgumentError(f"device must be gpu or {SIMULATOR}, not {device!r}")
    for name, count in (("candidates", candidates), ("jobs", 1 if jobs is None else jobs)):
        if not (isinstance(count, int) and count > 0):
            raise ArgumentError(f"{name} must be a positive int, not {count!r}")
    if not (isinstance(timeout, int | float) and 0 < timeout <= threading.TIMEOUT_MAX):
        raise ArgumentError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if not isinstance(ranker, Ranker | None):
        raise ArgumentError(f"ranker must be a tuning.Ranker, as kgraph train saves; not a {type(ranker).__name__}")


def _to_time_again(trials: Sequence[Trial]) -> set[Trial]:
    """The fastest few by their first times; and whichever leads once the later times count."""
    working = sorted((trial for trial in trials if trial.failure is None), key=lambda trial: trial.first_seconds or 0)
    return {trial for trial in (*working[:_FINALISTS], fastest(working)) if trial and trial.retimed_seconds is None}


def _batches(tasks: Iterable[_Task]) -> list[list[_Task]]:
    """Trials of one kernel go together, since a process lowers and compiles it once. The longest come first."""
    groups: dict[Hashable, list[_Task]] = {}
    for task in tasks:
        groups.setdefault(subjects.binary_of(task.problem, task.kernel), []).append(task)
    batches = [group[start : start + _BATCH] for group in groups.values() for start in range(0, len(group), _BATCH)]
    return sorted(batches, key=len, reverse=True)


def _outcomes(tasks: Sequence[_Task], lanes: Sequence[Lane]) -> Generator[tuple[_Task, Trial], None, None]:
    """Each task with its trial, as they finish."""
    pending = deque(_batches(tasks))
    finished: queue.Queue[tuple[_Task, Trial] | Exception] = queue.Queue()

    def work(lane: Lane) -> None:
        try:
            while batch := _take(pending):
                hangs = 0
                for task in batch:
                    skipped = {"failure": f"it was not run, because the same kernel hung in {hangs} other trials"}
                    reply: Message = lane.run(task.request) if hangs < _HANGS_ALLOWED else skipped
                    hangs += "hung" in reply
                    times = (task.first_seconds, reply.get("seconds"))
                    first, later = times if task.first_seconds else times[::-1]
                    finished.put((task, Trial(task.kernel, first, later, reply.get("failure"))))
        except Exception as error:  # raised again in the tuner's own thread
            finished.put(error)

    for lane in lanes:
        threading.Thread(target=work, args=(lane,), daemon=True).start()
    try:
        for _ in tasks:
            if isinstance(outcome := finished.get(), Exception):
                raise outcome
            yield outcome
    finally:
        pending.clear()


def _take(pending: deque[list[_Task]]) -> list[_Task]:
    try:
        return pending.popleft()
    except IndexError:
        return []


@contextmanager
def _bar(title: str, total: int, shown: bool) -> Iterator[Callable[[Trial], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns: list[Any] = [*Progress.get_default_columns(), MofNCompleteColumn(), "{task.fields[failed]} failed"]
    with Progress(*columns, console=Console(stderr=True, quiet=not (shown and total))) as bar:
        row = bar.add_task(title, total=total, failed=0)
        yield lambda trial: bar.update(row, advance=1, failed=bar.tasks[0].fields["failed"] + bool(trial.failure))
