"""Seeding, and facts about the running process."""

import ctypes
import hashlib
import os
import random
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

__all__ = ["TORCH_VERSION", "seed_all_rng"]

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on the text of `parts` alone, on any machine."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(errors="replace"), digest_size=8)
    return int.from_bytes(digest.digest(), "little") >> 1


def seed_all_rng(seed: int | None = None) -> None:
    """Seeds `random`, NumPy and torch. None draws a fresh seed."""
    seed = secrets.randbits(31) if seed is None else seed
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def reseed(seed: int, cuda: bool = True) -> None:
    """`seed_all_rng` for hot paths: it skips the devices that this process does not use."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if cuda and torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextmanager
def seeded(seed: int, cuda: bool = True) -> Iterator[None]:
    """Runs a block on generators seeded with `seed`, then puts their old states back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if cuda and torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        reseed(seed, cuda)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Has glibc reuse blocks, and not fault their pages in afresh. Larger ones would fragment."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not is_tuned and mallopt(_M_MMAP_THRESHOLD, 2**25):
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def is_interactive() -> bool:
    """Whether this is a notebook kernel or a Python prompt, which must outlive a failed job."""
    ipython = sys.modules.get("IPython")
    return hasattr(sys, "ps1") or (ipython is not None and ipython.get_ipython() is not None)
