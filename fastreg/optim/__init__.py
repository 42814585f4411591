"""SGD with its regularizers in one pass over all parameters."""

from fastreg.optim._groups import param_groups
from fastreg.optim._sgd import SGD

__all__ = ["SGD", "param_groups"]
