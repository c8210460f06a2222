import os
import shutil

import pytest
import torch
from safetensors import torch as safetensors
from torch import nn

from tests.run.torch.helpers import clean, only_finding

FORMATS = {
    "torch": (torch.save, torch.load),
    "safetensors": (safetensors.save_file, lambda path: safetensors.load_file(path)),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_skipped_save_writes_nothing_and_loads_back(kind, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.write_bytes(b"precious")

    def job():
        save = torch.save if kind == "torch" else safetensors.save_file
        load = torch.load if kind == "torch" else safetensors.load_file
        model = nn.Linear(3, 3).cuda()
        save(model.state_dict(), f"{old}.tmp")
        os.replace(f"{old}.tmp", old)
        shutil.copyfile(old, new)
        assert new.exists() and sorted(os.listdir(tmp_path)) == ["new", "old"]
        model.load_state_dict(load(new))

    assert any("not saved" in text for text in clean(job).assumptions)
    assert list(tmp_path.iterdir()) == [old] and old.read_bytes() == b"precious"


def test_a_whole_model_saved_to_an_open_file(tmp_path):
    def job():
        with open(tmp_path / "model.pt", "wb") as file:
            torch.save(nn.Linear(3, 3).cuda(), file)
        assert torch.load(tmp_path / "model.pt", weights_only=False).weight.is_cuda
        assert not torch.load(tmp_path / "model.pt", "cpu", weights_only=False).weight.is_cuda

    clean(job)
    assert list(tmp_path.iterdir()) == []


def test_real_data_is_really_saved_and_loaded(tmp_path):
    def job():
        torch.save({"ids": torch.arange(3)}, tmp_path / "data.pt")
        assert torch.load(tmp_path / "data.pt", map_location="cuda")["ids"].is_cuda

    clean(job)
    assert torch.load(tmp_path / "data.pt")["ids"].tolist() == [0, 1, 2]


def test_a_missing_folder_is_still_an_error(tmp_path):
    finding = only_finding(lambda: torch.save(nn.Linear(1, 1), tmp_path / "absent" / "model.pt"))
    assert finding.severity == "error" and "does not exist" in finding.message


@pytest.mark.parametrize("kind", FORMATS)
def test_large_weights_are_not_read(kind, tmp_path):
    save, load = FORMATS[kind]
    save({"weight": torch.ones(3000, 3000), "steps": torch.tensor([7])}, tmp_path / "model")

    def job():
        state = (torch.load if kind == "torch" else load)(tmp_path / "model")
        assert state["steps"].item() == 7 and state["weight"].shape == (3000, 3000)
        assert state["weight"][0].tolist() != [1.0] * 3000

    assert any("drawn" in text for text in clean(job).assumptions)
