"""Augmentation of a whole batch in one pass."""

from fastreg._augment.module import Augment

__all__ = ["Augment"]
