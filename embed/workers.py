"""Several processes filling one store, under torchrun or Slurm. They share only its directory."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import filelock

from mmists_jax.errors import InputError
from mmists_jax.runtime import filesystem
from mmists_jax.runtime.filesystem import acquire_lock

# Each launcher's environment variables: the rank, the worker count, and the first rank if not 0.
_LAUNCHERS = [
    ("SLURM_ARRAY_TASK_ID", "SLURM_ARRAY_TASK_COUNT", "SLURM_ARRAY_TASK_MIN"),
    ("RANK", "WORLD_SIZE", ""),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""),
]


class Worker(NamedTuple):
    """One of `workers` processes. It extracts every `workers`-th shard, starting at `rank`."""

    rank: int = 0
    workers: int = 1

    @staticmethod
    def from_environment() -> "Worker":
        """This process's rank. Each task of a Slurm array may itself be a torchrun or an srun."""
        array, torchrun, srun = (_read_worker_rank(*names) for names in _LAUNCHERS)
        outer = array or Worker()
        inner = torchrun or srun or Worker()
        return Worker(outer.rank * inner.workers + inner.rank, outer.workers * inner.workers)

    @contextmanager
    def lock_shard(self, directory: Path) -> Iterator[None]:
        """Locks this worker's shards, and excludes workers with another worker count."""
        filesystem.make_private_directory(directory)
        with ExitStack() as locks, filesystem.add_path_to_errors(directory):
            with get_store_lock(directory):
                for other in directory.glob(".lock-*"):
                    if not other.name.endswith(f"-of-{self.workers}"):
                        with acquire_lock(other):
                            pass
                locks.enter_context(
                    acquire_lock(directory / f".lock-{self.rank}-of-{self.workers}")
                )
                filesystem.remove_partial_writes(directory)
                for path in directory.iterdir():
                    filesystem.restrict_to_owner(path)
            yield


def get_store_lock(directory: Path) -> filelock.BaseFileLock:
    """Returns the lock that serialises all workers' writes to the store in `directory`.

    Network file systems need it where writes share a page.
    """
    return filelock.FileLock(directory / ".turn", timeout=600, mode=0o600)


def watch_parent_process() -> None:
    """Exits when torchrun does, because after a SIGKILL it cannot stop its workers."""
    launcher = os.getppid()

    def watch_parent() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch_parent, daemon=True).start()


def _read_worker_rank(
    rank_variable: str, count_variable: str, first_variable: str
) -> Worker | None:
    rank = os.environ.get(rank_variable)
    count = os.environ.get(count_variable)
    first = os.environ.get(first_variable, "0")
    if rank is None or count is None:
        return None
    if all(map(str.isdecimal, (rank, count, first))) and 0 <= int(rank) - int(first) < int(count):
        return Worker(int(rank) - int(first), int(count))
    raise InputError(
        f"{rank_variable} is {rank} and {count_variable} is {count}; workers must be "
        "numbered without gaps"
    )
