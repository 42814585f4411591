"""What users run: the self-check, the examples, and the code in the docs."""

import gzip
import importlib
import re
import struct
import sys

import pytest
import torch

import fastreg
from fastreg import __main__ as self_check
from tests.support import ROOT, python


def test_self_check():
    result = python("-m", "fastreg")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" ok ") >= 8


def test_self_check_notices_a_wrong_result(monkeypatch, capsys):
    right = fastreg.batch_norm
    monkeypatch.setattr(fastreg, "batch_norm", lambda *a, **k: right(*a, **k) * 1.001)
    monkeypatch.setattr(self_check, "_times", lambda calls, _: [1.0] * len(calls))
    monkeypatch.setattr(sys, "argv", ["fastreg"])
    assert self_check.main() == 1
    assert capsys.readouterr().out.count("WRONG") == 3 * (1 + torch.cuda.is_available())


@pytest.mark.parametrize(
    "options", [[], pytest.param(["--stock"], marks=pytest.mark.ci)], ids=["fastreg", "stock"]
)
def test_mlp_learns_the_digits(options):
    result = python(ROOT / "examples/mlp.py", *options)
    assert float(re.search(r"accuracy ([\d.]+)%", result.stdout)[1]) > 95, result.stderr


@pytest.mark.parametrize(
    ("ending", "pack"), [("-idx{}-ubyte.gz", gzip.compress), (".idx{}-ubyte", bytes)]
)
def test_mnist_files(tmp_path, monkeypatch, ending, pack):
    monkeypatch.syspath_prepend(ROOT / "examples")
    load = importlib.import_module("data").load
    with pytest.raises(SystemExit, match="no train-images"):
        load(tmp_path)
    images, labels = torch.randint(256, (5, 28, 28)).byte(), torch.arange(5).byte()
    (tmp_path / "raw").mkdir()
    for part in "train", "t10k":
        for name, t in ("images", images), ("labels", labels):
            data = struct.pack(f">{t.dim() + 1}I", 0x800 + t.dim(), *t.shape) + t.numpy().tobytes()
            path = tmp_path / "raw" / f"{part}-{name}{ending.format(t.dim())}"
            path.write_bytes(pack(data))
    for x, y in load(tmp_path):
        assert torch.equal(x[:, 0], images)
        assert y.tolist() == labels.tolist()
    path.write_bytes(pack(data[:-1]))
    with pytest.raises(SystemExit, match="not a whole IDX file"):
        load(tmp_path)


PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in p.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "docs"})


@pytest.mark.ci
def test_convnet_learns_the_digits():
    result = python(ROOT / "examples/convnet.py")
    assert float(re.search(r"accuracy ([\d.]+)%", result.stdout)[1]) > 95, result.stderr


@pytest.mark.ci
def test_torchrun_example():
    command = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", ROOT / "examples/distributed.py"]
    result = python(*command, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"accuracy ([\d.]+)%", result.stdout)[1]) > 95


@pytest.mark.ci
def test_overfitting_shows_all_three_regimes(tmp_path):
    result = python(ROOT / "examples/overfitting.py", "--sets", 2, cwd=tmp_path)
    underfit, overfit, regularised = map(float, re.findall(r"loss ([\d.]+)", result.stdout))
    assert regularised < min(underfit, overfit), result.stderr
    assert (tmp_path / "overfitting.png").exists()


def test_dropout_paper_reports_its_choice(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    paper = importlib.import_module("dropout_paper")
    load = paper.load
    monkeypatch.setattr(paper, "load", lambda _: load(None))
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)
    monkeypatch.setattr(sys, "argv", ["", "--data=.", "--epochs=1", "--rows", "dropout + max-norm"])
    paper.main()
    *tried, ours, stock = capsys.readouterr().out.splitlines()
    best = min(tried, key=lambda line: float(line.split()[-1][:-1]))
    assert best.split("}")[0].strip() in ours
    assert "stock PyTorch: test error" in stock
