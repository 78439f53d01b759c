"""Proposal generators: from feature maps to boxes that may hold an object."""

from ...utils.compat import also_importable_from
from .rpn import PROPOSAL_GENERATOR_REGISTRY, RPN, build_proposal_generator
from .rpn_head import RPN_HEAD_REGISTRY, StandardRPNHead, build_rpn_head

__all__ = [
    "PROPOSAL_GENERATOR_REGISTRY",
    "RPN",
    "RPN_HEAD_REGISTRY",
    "StandardRPNHead",
    "build_proposal_generator",
    "build_rpn_head",
]

also_importable_from(__name__, "build")
