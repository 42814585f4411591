"""EarlyStopping does not lose the best weights, whatever else happens to the model or the file."""

import copy
import errno
import pickle
import resource
import signal
import stat
from unittest import mock

import pytest
import torch
from torch import nn

from fastreg import EarlyStopping
from tests.support import python

pytestmark = pytest.mark.filterwarnings("error:fastreg")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "best.pt"


@pytest.fixture(params=["memory", "file"])
def place(request, path):
    return path if request.param == "file" else None


def improve(stopper, value):
    """Fills the weights with `value`, and makes them the best."""
    for param in stopper.model.parameters():
        param.data.fill_(value)
    stopper.step(-len(stopper.history))
    return stopper


def new_run(path, value):
    return improve(EarlyStopping(nn.Linear(1, 1), path=path), value)


def restored(stopper):
    for param in stopper.model.parameters():
        param.data.zero_()
    stopper.restore()
    (value,) = torch.cat([param.flatten() for param in stopper.model.parameters()]).unique()
    return value.item()


def files(path):
    """The weight in each file of the folder."""
    return {file.name: torch.load(file)["weight"].item() for file in path.parent.iterdir()}


def test_a_restarted_run_sets_other_weights_aside(path):
    new_run(path, 1)
    expected = {}
    for value in 2, 3:
        with pytest.warns(UserWarning, match="held other weights") as warned:
            improve(new_run(path, 9), value)
        (warning,) = warned
        (name,) = files(path).keys() - expected.keys() - {path.name}
        assert name in str(warning.message)
        assert warning.filename == __file__
        expected[name] = value - 1
        assert files(path) == expected | {path.name: value}


def test_a_file_set_aside_earlier_is_never_overwritten(path):
    path.write_text("notes")
    with pytest.warns(UserWarning, match="held other weights"):
        new_run(path, 1)
    (aside,) = set(path.parent.iterdir()) - {path}
    aside.write_text("edited")
    path.write_text("notes")
    with pytest.warns(UserWarning, match="held other weights"):
        new_run(path, 1)
    assert {file.read_text() for file in set(path.parent.iterdir()) - {path}} == {"notes", "edited"}


def test_replicas_and_a_resumed_run_share_one_file(path):
    replicas = [new_run(path, 1), new_run(path, 1)]
    state = replicas[0].state_dict()
    for replica in replicas:
        improve(replica, 2)
    assert [restored(replica) for replica in replicas] == [2, 2]
    resumed = EarlyStopping(nn.Linear(1, 1), path=path)
    resumed.load_state_dict(state)
    assert files(path) == {path.name: 1}
    assert files(improve(resumed, 3).path) == {path.name: 3}


def test_another_runs_weights_are_never_restored(path):
    first = new_run(path, 1)
    with pytest.warns(UserWarning, match="held other weights"):
        second = new_run(path, 2)
    assert (restored(first), restored(second)) == (1, 2)
    improve(first, 3)
    for read in second.restore, second.state_dict:
        with pytest.raises(RuntimeError, match=r"best\.pt no longer holds this run's best"):
            read()
    assert second.model.weight == 2
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"best\.pt, which is gone"):
        first.restore()


def network():
    return nn.Sequential(nn.Linear(1, 1), nn.Sequential(nn.BatchNorm1d(1)))


def compiled_twice():
    model = network()
    model[1][0] = torch.compile(model[1][0])
    return torch.compile(model)


def test_a_compiled_model_is_kept_with_plain_keys(place):
    stopper = improve(EarlyStopping(compiled_twice(), path=place), 7)
    assert restored(stopper) == 7
    weights = torch.load(place) if place else stopper.state_dict()["weights"]
    plain = network()
    assert weights._metadata == plain.state_dict()._metadata
    plain.load_state_dict(weights)
    assert plain[1][0].weight == 7


@pytest.mark.parametrize("make", [network, compiled_twice])
def test_a_state_with_the_wrappers_keys_loads(make, place):
    source = improve(EarlyStopping(compiled_twice()), 7)
    stopper = EarlyStopping(make(), path=place)
    stopper.load_state_dict(source.state_dict() | {"weights": source.model.state_dict()})
    assert restored(stopper) == 7


def test_a_stopper_pickled_by_release_0_2_2_goes_on(place):
    stopper = new_run(place, 1)
    del stopper._file
    stopper = pickle.loads(pickle.dumps(stopper))
    assert restored(stopper) == 1
    assert restored(copy.deepcopy(improve(stopper, 2))) == 2


class WithExtraState(nn.Linear):
    extra = range(3)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_is_restored(place):
    stopper = improve(EarlyStopping(WithExtraState(1, 1), path=place), 1)
    stopper.model.extra = None
    stopper.restore()
    assert stopper.model.extra == range(3)


class FailsWhenUnpickled:
    def __reduce__(self):
        return pytest.fail, ("a file that the stopper did not write was unpickled",)


@pytest.mark.parametrize("as_zip", [True, False])
def test_no_other_file_is_unpickled(path, as_zip):
    stopper = new_run(path, 1)
    torch.save({"weight": FailsWhenUnpickled()}, path, _use_new_zipfile_serialization=as_zip)
    with pytest.raises(RuntimeError, match="no longer holds"):
        stopper.restore()
    with pytest.warns(UserWarning, match="held other weights"):
        new_run(path, 2)


def test_a_link_is_written_through_and_the_mode_stays(path, tmp_path):
    target = tmp_path / "disk" / "weights.pt"
    path.symlink_to(target)
    stopper = new_run(path, 1)
    target.chmod(0o660)
    improve(stopper, 2)
    assert path.is_symlink()
    assert files(target) == {target.name: 2}
    assert stat.S_IMODE(target.stat().st_mode) == 0o660


def test_a_killed_save_leaves_the_previous_best_and_the_next_one_tidies_up(path):
    script = """
import os, sys, torch, fastreg
model = torch.nn.Linear(1, 1)
stopper = fastreg.EarlyStopping(model, path=sys.argv[1])
model.weight.data.fill_(5), model.bias.data.fill_(5)
stopper.step(2)
model.weight.data.fill_(6)
torch.save = lambda _, file: (file.write(b"PK"), file.flush(), os.kill(os.getpid(), 9))
stopper.step(1)
"""
    assert python("-c", script, path).returncode == -signal.SIGKILL
    assert torch.load(path)["weight"] == 5
    assert len(list(path.parent.iterdir())) == 2
    new_run(path, 5)
    assert files(path) == {path.name: 5}


def test_a_live_replicas_draft_is_not_removed(path):
    first, second = new_run(path, 1), new_run(path, 1)
    save = torch.save

    def save_while_the_replica_does(weights, file):
        with mock.patch("torch.save", save):
            improve(second, 2)
        save(weights, file)

    with mock.patch("torch.save", save_while_the_replica_does):
        improve(first, 2)
    assert files(path) == {path.name: 2}


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_failed_write_names_the_file_and_changes_nothing(path, room):
    stopper = improve(EarlyStopping(nn.Linear(300, 300), path=path), 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # stands for a full disk
    try:
        with pytest.raises(OSError, match=r"cannot save the best weights in .*best\.pt") as raised:
            improve(stopper, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert list(path.parent.iterdir()) == [path]
    assert (restored(stopper), len(stopper.history)) == (1, 1)


def test_tied_weights_are_kept_once(place):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False), nn.Linear(5, 3, False))
    model[1].weight = model[0].weight
    model[2].weight = nn.Parameter(model[0].weight.data.t())
    expected = copy.deepcopy(model.state_dict())
    stopper = EarlyStopping(model, path=place)
    stopper.step(1)
    model[0].weight.data.zero_()
    weights = stopper.state_dict()["weights"]
    assert len({tensor.untyped_storage().data_ptr() for tensor in weights.values()}) == 1
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
