"""Saves every so many steps, and keeps only the newest."""

from pathlib import Path
from typing import Any

from .checkpointer import DetectionCheckpointer
from .folder import numbered_checkpoints


class PeriodicCheckpointer:
    """Writes model_0000999.pth after 1,000 steps, and model_final.pth after `max_iter`."""

    def __init__(
        self,
        checkpointer: DetectionCheckpointer,
        period: int,
        max_iter: int | None = None,
        max_to_keep: int | None = None,
        file_prefix: str = "model",
    ) -> None:
        self.checkpointer, self.file_prefix = checkpointer, file_prefix
        self.period, self.max_iter, self.max_to_keep = int(period), max_iter, max_to_keep

    def is_due(self, iteration: int) -> bool:
        return self.period > 0 and (iteration + 1) % self.period == 0

    def step(self, iteration: int, **kwargs: Any) -> None:
        """Call after step `iteration`, counted from 0. `kwargs` go into the file."""
        if self.is_due(iteration):
            self.save_numbered(iteration, **kwargs)
        if self.max_iter is not None and iteration + 1 >= self.max_iter:
            self.save(f"{self.file_prefix}_final", iteration=iteration, **kwargs)

    def save(self, name: str, **kwargs: Any) -> None:
        self.checkpointer.save(name, **kwargs)

    def save_numbered(self, iteration: int, **kwargs: Any) -> None:
        name = f"{self.file_prefix}_{iteration:07d}"
        self.save(name, iteration=iteration, **kwargs)
        if self.max_to_keep and self.checkpointer.save_to_disk and self.checkpointer.save_dir:
            saved = numbered_checkpoints(Path(self.checkpointer.save_dir), self.file_prefix)
            # Any with a higher number are damaged ones that this run fell back past.
            for path in [path for path in saved if path.stem <= name][: -self.max_to_keep]:
                path.unlink()
