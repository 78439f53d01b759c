"""The hook that drives the scheduler."""

from typing import Any

from ...solver.lr_scheduler import StepSchedule
from .base import HookBase


class LRScheduler(HookBase):
    """With no arguments, it uses the trainer's optimizer and scheduler."""

    def __init__(self, optimizer: Any = None, scheduler: Any = None) -> None:
        self._optimizer, self._scheduler = optimizer, scheduler

    @property
    def optimizer(self) -> Any:
        return self._optimizer or self.trainer.optimizer

    @property
    def scheduler(self) -> Any:
        return self._scheduler or self.trainer.scheduler

    def before_step(self) -> None:
        if isinstance(self.scheduler, StepSchedule):
            self.scheduler.step(self.trainer.iter)

    def after_step(self) -> None:
        rate = self.optimizer.param_groups[0]["lr"]
        self.trainer.storage.put_scalar("lr", rate, smoothing_hint=False)
        self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self.scheduler, StepSchedule):
            return {}
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return {"scheduler": self.scheduler.state_dict(), "rates": rates}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if isinstance(self.scheduler, StepSchedule):
            return
        # A checkpoint holds a Counter, such as MultiStepLR's milestones, as a plain dict.
        kinds = {
            key: type(value)
            for key, value in self.scheduler.state_dict().items()
            if isinstance(value, dict)
        }
        saved = state_dict["scheduler"]
        self.scheduler.load_state_dict(
            {k: kinds[k](v) if k in kinds else v for k, v in saved.items()}
        )
        for group, rate in zip(self.optimizer.param_groups, state_dict["rates"]):
            group["lr"] = rate
