"""The hook interface."""

from collections.abc import Callable
from typing import Any


class HookBase:
    """Override the methods that you need. Every rank runs the same hooks, in the same order.

    What `state_dict` returns, in tensors and plain types, is saved in checkpoints from rank 0 and
    given to `load_state_dict` on every rank when the run resumes.
    """

    trainer: Any = None

    def before_train(self) -> None:
        pass

    def before_step(self) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def after_step(self) -> None:
        pass

    def after_train(self) -> None:
        """Runs if training reaches its end; not after an error or a signal."""

    def close(self) -> None:
        """Runs however training ends. It must make no collective call."""

    def save_before_stop(self) -> bool:
        """Runs when a signal stops training. Returns whether it saved a checkpoint."""
        return False

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    @property
    def is_users(self) -> bool:
        """Whether it runs code that is not d2lite's."""
        return not type(self).__module__.startswith("d2lite.")


def is_due(trainer: Any, period: int) -> bool:
    """Whether the step just done ends a period. The last step is left to `after_train`."""
    done = trainer.iter + 1
    return period > 0 and done % period == 0 and done < trainer.max_iter


class CallbackHook(HookBase):
    """A hook made of functions, each of which takes the trainer."""

    is_users = True

    def __init__(
        self,
        *,
        before_train: Callable[[Any], None] | None = None,
        after_train: Callable[[Any], None] | None = None,
        before_step: Callable[[Any], None] | None = None,
        after_step: Callable[[Any], None] | None = None,
    ) -> None:
        given = {
            "before_train": before_train,
            "after_train": after_train,
            "before_step": before_step,
            "after_step": after_step,
        }
        for method, function in given.items():
            if function is not None:
                setattr(self, method, lambda function=function: function(self.trainer))
