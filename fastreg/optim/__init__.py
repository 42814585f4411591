"""SGD and AdamW, with their regularizers and clipping, in one pass over all parameters."""

from fastreg.optim._adamw import AdamW
from fastreg.optim._groups import param_groups
from fastreg.optim._sgd import SGD

__all__ = ["SGD", "AdamW", "param_groups"]
