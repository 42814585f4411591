"""What users stored opens whole: the files of release 0.2.2, and those that are written today."""

import pickle
import re
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastreg
from fastreg.reference._augment_params import FIELDS
from tests.stored import write
from tests.support import python

RELEASED = Path(__file__).with_name("0.2.2")


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    write.write(folder)
    return folder


@pytest.fixture(params=["0.2.2", "today"])
def folder(request):
    return RELEASED if request.param == "0.2.2" else request.getfixturevalue("today")


@pytest.fixture(params=["torch.load", "pickle"])
def stored(request, folder):
    if request.param == "pickle":
        return pickle.loads((folder / "everything.pickle").read_bytes())
    objects = torch.load(folder / "objects.pt", weights_only=False)
    return objects | torch.load(folder / "weights_only.pt", weights_only=True)


def test_a_mask(stored):
    mask = stored["masks"]["mask"]
    assert type(mask) is fastreg.Mask
    assert_close(fastreg.apply_mask(write.values(3, 7).t(), mask), stored["masks"]["y"])


def test_augment(stored):
    module = stored["augment"]["module"]
    new = write.augment()["module"]
    assert repr(module) == repr(new)
    assert_close(module.eval()(write.images()), stored["augment"]["eval"])
    results = []
    for each in module.train(), new:
        torch.manual_seed(1)
        results.append(each(write.images(), torch.arange(3)))
    assert_close(*results, rtol=0, atol=0)


def test_augment_params(stored):
    params = stored["draws"]["params"]
    for name, values in stored["draws"]["fields"].items():
        assert torch.equal(getattr(params, name), values), name
    params.noise.zero_()
    replayed = write.augment()["module"](write.images(), params=params)
    assert_close(replayed, stored["draws"]["quiet"])


def test_an_optimizer(stored):
    optimizer = stored["optimizer"]["optimizer"]
    assert type(optimizer) is fastreg.optim.SGD
    optimizer.load_state_dict(optimizer.state_dict())
    assert_close(write.step(optimizer), stored["optimizer"]["next"])


def test_an_optimizers_state(stored):
    saved = stored["optimizer_state"]
    optimizer = write.new_optimizer()
    for param, weight in zip(write.parameters(optimizer), saved["weights"], strict=True):
        param.detach().copy_(weight)
    optimizer.load_state_dict(saved["state"])
    assert_close(optimizer.state_dict()["state"], saved["state"]["state"], rtol=0, atol=0)
    assert_close(write.step(optimizer), saved["next"])


def check_stopper(stopper):
    assert stopper.history == [(1.0, 0.5), (0.5, 0.25), (0.75, 0.375)]
    assert stopper.step(0.6)
    stopper.restore()
    assert stopper.model.weight.tolist() == [[2, 2]]
    nn.init.constant_(stopper.model.weight, 5)
    assert not stopper.step(0.1)
    assert stopper.state_dict()["weights"]["weight"].tolist() == [[5, 5]]


def test_a_stopper(stored):
    check_stopper(stored["stoppers"][0])


def test_a_stopper_with_its_file(stored, folder, tmp_path, monkeypatch):
    (tmp_path / "best.pt").write_bytes((folder / "best.pt").read_bytes())
    monkeypatch.chdir(tmp_path)
    check_stopper(stored["stoppers"][1])
    assert torch.load("best.pt", weights_only=True)["weight"].tolist() == [[5, 5]]


def test_a_stoppers_state(stored):
    stopper = fastreg.EarlyStopping(nn.Linear(2, 1), patience=2)
    stopper.load_state_dict(stored["stopper_state"])
    check_stopper(stopper)


def test_an_old_path_is_as_trusted_as_its_class():
    with torch.serialization.safe_globals([nn.Linear]):
        with pytest.raises(pickle.UnpicklingError, match="EarlyStopping"):
            torch.load(RELEASED / "stopper.pt", weights_only=True)
        with torch.serialization.safe_globals([fastreg.EarlyStopping]):
            check_stopper(torch.load(RELEASED / "stopper.pt", weights_only=True))


@pytest.mark.parametrize("name", ["whole", "traced", "traced norm", "traced calls"])
def test_a_model(stored, name):
    model, result, state = stored["models"][name]
    assert_close(model(write.values(4, 3, 2, 2, 2)), result)
    assert_close(model.state_dict(), state)


def test_an_explanation(stored):
    explanation = stored["explanation"]["explanation"]
    assert type(explanation) is fastreg.Explanation
    assert explanation.fused[0].steps == ("batch_norm", "relu")
    assert str(explanation) == stored["explanation"]["text"]


def test_references_to_public_names(stored):
    assert stored["names"].items() <= write.public_names().items()
    assert stored["partial"](torch.ones(2)).tolist() == [0, 0]


def test_loading_imports_fastreg_by_itself():
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))['masks']['mask'].p)"
    result = python("-c", script, RELEASED / "everything.pickle")
    assert result.stdout == "0.25\n", result.stderr


def named_modules(path):
    """The fastreg modules in a torch.save file's pickle, and in the imports of its traced code."""
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        data = archive.read(name)
    return {name.decode() for name in re.findall(rb"(?:c|from )(fastreg[\w.]*)\s", data)}


def test_new_pickles_name_only_public_packages(today, tmp_path):
    old = torch.load(RELEASED / "objects.pt", weights_only=False)
    compiled = torch.compile(nn.ReLU(), backend="fastreg")
    torch.save([old, compiled], tmp_path / "again.pt")
    paths = [*today.glob("*.pt"), tmp_path / "again.pt"]
    public = {"fastreg", "fastreg.nn", "fastreg.optim", "fastreg.reference"}
    assert set().union(*map(named_modules, paths)) == public


def stored_with_columns(table, columns):
    params = fastreg.AugmentParams.__new__(fastreg.AugmentParams)
    params.__setstate__({"table": table, "noise_key": torch.arange(2), "columns": columns})
    return params


def test_augment_params_are_read_by_field_name():
    params = stored_with_columns(
        torch.tensor([[0.5, 3, 4, 1]]), ["mixup", "translate", "translate", "flip"]
    )
    expected = FIELDS | {"mixup": [0.5], "translate": [3, 4], "flip": [1]}
    assert {name: getattr(params, name).flatten().tolist() for name in FIELDS} == expected


def test_a_field_of_a_later_release_is_not_dropped():
    with pytest.raises(ValueError, match=r"unknown fields \['swirl'\]"):
        stored_with_columns(torch.ones(1, 2), ["flip", "swirl"])
