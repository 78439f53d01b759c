"""Picks the anchors or proposals that enter a loss."""

import torch

__all__ = ["subsample_labels"]


def draw_samples(
    labels: torch.Tensor, num_samples: int, positive_fraction: float, bg_label: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Random indices into the last axis of `labels`, objects first, and which of them are drawn.

    The shapes do not depend on the labels, so nothing here waits for a GPU.
    """
    keys = torch.rand(labels.shape, device=labels.device)

    def shuffled(eligible: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor]:
        top = keys.masked_fill(~eligible, -1).topk(min(most, keys.shape[-1]))
        return top.indices, top.values >= 0

    is_object = (labels != -1) & (labels != bg_label)
    objects, object_drawn = shuffled(is_object, int(num_samples * positive_fraction))
    others, other_drawn = shuffled(labels == bg_label, num_samples)
    other_drawn &= other_drawn.cumsum(-1) + object_drawn.sum(-1, keepdim=True) <= num_samples
    return torch.cat([objects, others], -1), torch.cat([object_drawn, other_drawn], -1)


def subsample_labels(
    labels: torch.Tensor, num_samples: int, positive_fraction: float, bg_label: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices of objects, up to their fraction, and of background to fill up. -1 is never drawn."""
    indices, drawn = draw_samples(labels, num_samples, positive_fraction, bg_label)
    indices = indices[drawn]
    is_background = labels[indices] == bg_label
    return indices[~is_background], indices[is_background]
