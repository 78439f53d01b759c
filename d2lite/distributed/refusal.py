"""Under torchrun or srun every copy of a script meets the same mistake. One of them reports it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from ..utils.errors import UserError
from .console import first_to_speak, say
from .plan import srun_tasks


@contextmanager
def refusing_once() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        launch = _shared_launch()
        if launch is None:
            raise
        with first_to_speak(launch) as is_first:
            if is_first:
                say(str(error))
        raise SystemExit(error.exit_status) from None


def _shared_launch() -> object:
    """Something that only the copies started with this one have in common, if there are any."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return os.getppid(), psutil.Process(os.getppid()).create_time()
    if srun_tasks(os.environ) > 1:
        names = ("JOB_ID", "STEP_ID", "NODEID", "SRUN_COMM_PORT")
        return [os.environ.get(f"SLURM_{name}") for name in names]
    return None
