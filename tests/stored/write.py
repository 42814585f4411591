"""Writes one of everything that users store into a folder, with the results that each must give.

The folder `0.2.2` is the work of commit 1967eaa. With a checkout of that commit in RELEASE:

    PYTHONPATH=RELEASE python tests/stored/write.py tests/stored/0.2.2

The tests run `write` on the current code too, so it may use only what both have.
"""

import copy
import functools
import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import fastreg


def values(*shape):
    return torch.arange(torch.Size(shape).numel()).mul(1.7).sin().view(shape)


def images():
    return values(3, 3, 8, 8).abs().mul(255).byte()


def masks():
    y, mask = fastreg.dropout_with_mask(values(3, 7).t(), 0.25)
    return {"mask": mask, "y": y}


def augment():
    geometry = {"crop": 6, "padding": 1, "hflip": 0.5, "degrees": 20, "translate": 0.2}
    colour = {"brightness": 0.2, "contrast": 0.3, "saturation": 0.4, "hue": 0.1, "noise": 0.01}
    boxes = {"erase": 0.9, "cutout": 2, "mixup": 0.8, "cutmix": 1.0, "num_classes": 4}
    module = fastreg.Augment(**geometry, scale=(0.8, 1.2), **colour, **boxes, mean=0.4, std=0.3)
    return {"module": module, "text": repr(module), "eval": copy.deepcopy(module).eval()(images())}


def draws():
    module = augment()["module"]
    params = module.sample(images())
    names = "top left flip angle translate scale brightness contrast saturation hue noise"
    names += " erase cutout cutmix mixup noise_key"
    fields = {name: getattr(params, name).clone() for name in names.split()}
    quiet = copy.deepcopy(params)
    quiet.noise.zero_()  # its values differ between the kernels and the reference
    return {"params": params, "fields": fields, "quiet": module(images(), params=quiet)}


def new_optimizer():
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2).bfloat16())
    groups = fastreg.optim.param_groups(model, weight_decay=0.1, l1=0.01, max_norm=0.5)
    return fastreg.optim.SGD(groups, lr=0.1, momentum=0.9)


def parameters(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def step(optimizer):
    for param in parameters(optimizer):
        param.grad = values(*param.shape).to(param.dtype)
    optimizer.step()
    optimizer.zero_grad()
    return [param.detach().clone() for param in parameters(optimizer)]


def optimizer():
    made = new_optimizer()
    step(made)
    return {"optimizer": made, "next": step(copy.deepcopy(made))}


def optimizer_state():
    made = new_optimizer()
    weights = step(made)
    return {"state": copy.deepcopy(made.state_dict()), "weights": weights, "next": step(made)}


def stopper(path=None):
    """Its best weights are all 2, and one more bad step stops it."""
    made = fastreg.EarlyStopping(nn.Linear(2, 1), patience=2, path=path)
    for epoch, loss in enumerate([1.0, 0.5, 0.75], 1):
        nn.init.constant_(made.model.weight, epoch)
        made.step(loss, loss / 2)
    return made


def network():
    return nn.Sequential(
        fastreg.nn.BatchNorm3d(3),
        nn.Flatten(3),
        fastreg.nn.BatchNorm2d(3),
        fastreg.nn.NormAct(fastreg.nn.SyncBatchNorm(3), "silu", dropout=0.25, drop_path=0.5),
        nn.Flatten(2),
        fastreg.nn.BatchNorm1d(3, momentum=None),
        fastreg.nn.Dropout(0.125),
        fastreg.nn.DropPath(0.25),
    )


def calls(x):
    options = {"residual": x, "activation": "leaky_relu"}
    y = fastreg.batch_norm(x, None, None, training=True, eps=0.5, **options)
    y = fastreg.dropout(y, 1.0, residual=fastreg.dropout(y, 0.5, False, activation="gelu"))
    y = fastreg.drop_path(x, 1.0, residual=y)
    return y + fastreg.apply_mask(x, fastreg.dropout_with_mask(x, 0.0)[1])


def models():
    """Each with its result, and its state after that call."""
    x = values(4, 3, 2, 2, 2)
    trained = network()
    trained(x)
    found = {
        "whole": trained.eval(),
        "traced": torch.fx.symbolic_trace(copy.deepcopy(trained)).eval(),
        "traced norm": torch.fx.symbolic_trace(fastreg.nn.BatchNorm3d(3, eps=0.5, momentum=0.25)),
        "traced calls": torch.fx.symbolic_trace(calls),
    }
    twins = copy.deepcopy(found)
    return {name: (found[name], twin(x), twin.state_dict()) for name, twin in twins.items()}


def explanation():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout2d())
    made = fastreg.explain(model, values(2, 3, 2, 2))
    return {"explanation": made, "text": str(made)}


def public_names():
    packages = fastreg, fastreg.nn, fastreg.optim, fastreg.reference
    found = {f"{p.__name__}.{name}": getattr(p, name) for p in packages for name in p.__all__}
    found["back end"] = torch._dynamo.lookup_backend("fastreg")  # as a compiled model holds it
    return {name: target for name, target in found.items() if callable(target)}


def write(folder):
    torch.manual_seed(0)
    with_file = stopper(folder / "best.pt")
    weights_only = {
        "masks": masks(),
        "draws": draws(),
        "optimizer_state": optimizer_state(),
        "stopper_state": with_file.state_dict(),
    }
    with_file.path = Path("best.pt")  # wherever the folder is
    objects = {
        "augment": augment(),
        "optimizer": optimizer(),
        "stoppers": [stopper(), with_file],
        "models": models(),
        "explanation": explanation(),
        "names": public_names(),
        "partial": functools.partial(fastreg.dropout, p=1.0),
    }
    torch.save(weights_only, folder / "weights_only.pt")
    torch.save(objects, folder / "objects.pt")
    torch.save(stopper(), folder / "stopper.pt")
    (folder / "everything.pickle").write_bytes(pickle.dumps(weights_only | objects))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
