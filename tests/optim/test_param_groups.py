"""Which parameters get which regularizer, and checkpoints from when the groups were different."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as checkpoints

from fastreg.optim import SGD, param_groups


def settings(model, optimizer):
    """Each parameter's weight decay, L1 and max-norm, by its name."""
    names = {param: name for name, param in model.named_parameters()}
    return {
        names[param]: (group["weight_decay"], group["l1"], group["max_norm"])
        for group in optimizer.param_groups
        for param in group["params"]
    }


class Transformer(nn.Module):
    def __init__(self, exempt=("position",)):
        super().__init__()
        self.position = nn.Parameter(torch.randn(1, 5, 4))
        self.table = nn.Parameter(torch.randn(5, 4))
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
        self.exempt = exempt

    def no_weight_decay(self):
        return set(self.exempt)


def test_each_kind_of_layer():
    model = nn.ModuleDict(
        {
            "linear": nn.Linear(2, 2),
            "tied": nn.Linear(2, 2, bias=False),
            "conv": nn.Conv1d(2, 2, 1),
            "words": nn.Embedding(3, 2),
            "gru": nn.GRU(2, 2),
            "up": nn.ConvTranspose2d(2, 3, 1),
            "layer": nn.LayerNorm((2, 2)),
            "batch": nn.BatchNorm1d(2),
            "attention": nn.MultiheadAttention(2, 1, add_bias_kv=True),
            "normed": nn.utils.parametrizations.spectral_norm(nn.ConvTranspose1d(2, 2, 1)),
            "own": nn.ParameterDict({"weight": torch.ones(2, 2)}),
        }
    )
    model.tied.weight = model.linear.weight
    model.linear.adapter = nn.Parameter(torch.ones(2, 2))
    weights = ["linear.weight", "conv.weight", "words.weight"]
    weights += ["gru.weight_ih_l0", "gru.weight_hh_l0"]
    weights += ["attention.in_proj_weight", "attention.out_proj.weight"]
    no_units = ["up.weight", "normed.parametrizations.weight.original"]
    no_units += ["own.weight", "linear.adapter"]
    expected = {name: (0, 0, None) for name, _ in model.named_parameters()}
    expected |= dict.fromkeys(weights, (0.1, 0.2, 3)) | dict.fromkeys(no_units, (0.1, 0.2, None))
    optimizer = SGD(param_groups(model, 0.1, 0.2, 3.0), weight_decay=9, max_norm=9)
    assert settings(model, optimizer) == expected


def test_an_option_that_is_not_given_is_the_optimizers():
    model = nn.Linear(2, 2)
    optimizer = SGD(param_groups(model), weight_decay=0.5, l1=0.25, max_norm=3)
    assert settings(model, optimizer) == {"weight": (0.5, 0.25, 3), "bias": (0, 0, None)}
    optimizer = SGD(param_groups(model, weight_decay=0), weight_decay=0.5, l1=0.25)
    assert settings(model, optimizer)["weight"] == (0, 0.25, None)
    adam = torch.optim.AdamW(param_groups(model), weight_decay=0.5)
    assert [group["weight_decay"] for group in adam.param_groups] == [0.5, 0]


@pytest.mark.parametrize("name", ["blocks.2.weight", "blocks.2", "*.2.weight"])
@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential, torch.compile])
def test_what_no_weight_decay_names_is_spared(name, wrap):
    model = Transformer(exempt=["position", name])
    found = settings(model, SGD(param_groups(wrap(model), weight_decay=0.1, max_norm=3)))
    assert found["position"] == found["blocks.2.weight"] == (0, 0, None)
    assert (found["table"], found["blocks.0.weight"]) == ((0.1, 0, None), (0.1, 0, 3))


@pytest.mark.models
def test_timms_vision_transformer():
    import timm

    with torch.device("meta"):
        model = timm.create_model("vit_tiny_patch16_224", depth=1)
    found = settings(model, SGD(param_groups(model, weight_decay=0.1, max_norm=3)))
    assert found["pos_embed"] == found["cls_token"] == (0, 0, None)
    assert found["blocks.0.attn.qkv.weight"] == found["patch_embed.proj.weight"] == (0.1, 0, 3)


def released_groups(model):
    """What `param_groups(model, weight_decay=0.1, max_norm=3)` gave in release 0.2.2."""
    transposed = {m.weight for m in model.modules() if isinstance(m, nn.ConvTranspose1d)}
    groups = [
        {"params": [], "weight_decay": 0.1, "l1": 0.0, "max_norm": 3},
        {"params": [], "weight_decay": 0.1, "l1": 0.0, "max_norm": None},
        {"params": [], "weight_decay": 0.0, "l1": 0.0, "max_norm": None},
    ]
    for param in model.parameters():
        groups[2 if param.dim() < 2 else int(param in transposed)]["params"].append(param)
    return [group for group in groups if group["params"]]


def present_groups(model):
    return param_groups(model, weight_decay=0.1, max_norm=3)


def stepped(groups):
    optimizer = SGD(groups, lr=0.25, momentum=0.9)
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = torch.randn_like(param)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def assert_resumed(model, source, target, expected):
    for param in model.parameters():
        torch.testing.assert_close(target.state[param], source.state[param], rtol=0, atol=0)
    assert settings(model, target) == expected
    assert {(group["lr"], group["momentum"]) for group in target.param_groups} == {(0.25, 0.9)}


def swapped_groups():
    """Its two groups keep their sizes, and exchange their members."""
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ConvTranspose1d(2, 2, 1, bias=False))
    model.no_weight_decay = lambda: {"0.weight"}
    return model


MODELS = {
    "a new group": Transformer,
    "no new group": lambda: Transformer(exempt=["position", "table"]),
    "a transposed layer": lambda: nn.Sequential(Transformer(), nn.ConvTranspose1d(2, 2, 1)),
    "the same sizes": swapped_groups,
    "no layer": lambda: nn.ParameterList([torch.randn(2, 2), torch.randn(2)]),
    "bfloat16": lambda: Transformer().bfloat16(),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("saved_with", [released_groups, present_groups])
def test_a_checkpoint_gives_each_parameter_its_own_momentum(make, saved_with):
    model, file = make(), io.BytesIO()
    source = stepped(saved_with(model))
    torch.save(source.state_dict(), file)
    model, source, target = copy.deepcopy((model, source, SGD(present_groups(model))))
    expected = settings(model, target)
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_resumed(model, source, target, expected)
    again = SGD(present_groups(model))
    again.load_state_dict(target.state_dict())
    assert_resumed(model, source, again, expected)


def test_an_old_checkpoint_of_several_calls_and_a_group_of_ones_own():
    model = nn.Sequential(Transformer(), nn.Linear(2, 2), Transformer(exempt=[]))

    def groups(make):
        return [*make(model[0]), {"params": list(model[1].parameters())}, *make(model[2])]

    source, target = stepped(groups(released_groups)), SGD(groups(present_groups))
    expected = settings(model, target)
    target.load_state_dict(source.state_dict())
    assert_resumed(model, source, target, expected)


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("saved_with", [released_groups, present_groups])
def test_a_distributed_checkpoint_which_goes_by_name(make, saved_with):
    model = make()
    source, target = stepped(saved_with(model)), SGD(present_groups(model), momentum=0.9)
    expected = settings(model, target)
    saved = checkpoints.get_optimizer_state_dict(model, source)
    checkpoints.set_optimizer_state_dict(model, target, saved)
    assert_resumed(model, source, target, expected)


def test_another_models_checkpoint_is_refused():
    target = SGD(present_groups(Transformer()))
    with pytest.raises(ValueError, match="parameter group"):
        target.load_state_dict(stepped(present_groups(nn.Linear(2, 2))).state_dict())
    assert not target.state
