"""Early stopping, and the keeping of the best weights."""

from fastreg._early_stopping.stopper import EarlyStopping

__all__ = ["EarlyStopping"]
