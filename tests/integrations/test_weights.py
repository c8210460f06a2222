"""Weights are not downloaded, and need not be here. The Hub is a server of the test's own."""

import hashlib
import json
import os
import re
import shutil
from collections import OrderedDict
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch

from shapespec import dry_run
from tests.run.isolation import servers
from tests.run.isolation.running import supervised

hub = pytest.importorskip("huggingface_hub")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

COMMIT = "a" * 40
FROM_HEADERS = "the weights of me/model were not downloaded"


class Hub(servers.Handler):
    """Serves the folder `remote` as any repository."""

    def answer(self):
        path, folder = urlsplit(self.path).path, self.server.folder
        status, headers = 200, {"X-Repo-Commit": COMMIT}
        if "/tree/" in path:
            facts = ({"path": f.name, "size": f.stat().st_size} for f in folder.iterdir())
            data = json.dumps([{"type": "file", "oid": COMMIT, **each} for each in facts]).encode()
        elif path.startswith("/api/"):
            data = json.dumps({"id": "me/model", "sha": COMMIT}).encode()
        elif (file := folder / path.rpartition("/")[2]).is_file():
            data = file.read_bytes()
            headers["ETag"] = hashlib.sha256(data).hexdigest()
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if span and self.server.has_ranges:
                status, data = 206, data[int(span[1]) : int(span[2]) + 1]
        else:
            status, data, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(data)
            self.wfile.write(data)

    do_GET = do_HEAD = answer


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    for name in ("remote", "project", "cache"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with servers.web(handler=Hub) as server:
        server.folder, server.sent, server.has_ranges = tmp_path / "remote", 0, True
        server.cache = tmp_path / "cache"
        monkeypatch.setenv("HF_HUB_CACHE", str(server.cache))
        monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        constants = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        constants |= {"HF_HUB_CACHE": str(server.cache), "HF_HUB_OFFLINE": False}
        for name, value in constants.items():
            monkeypatch.setattr(hub.constants, name, value)
        monkeypatch.setattr(hub.hf_api.api, "endpoint", server.url)
        yield server
        hub.close_session()


def small_model():
    config = transformers.GPT2Config(
        vocab_size=9000, n_positions=4500, n_embd=64, n_layer=1, n_head=1
    )
    return transformers.GPT2LMHeadModel(config)


def train(name="me/model", **options):
    model, info = transformers.GPT2LMHeadModel.from_pretrained(
        name, output_loading_info=True, **options
    )
    assert not any(info.values()) and model.lm_head.weight is model.transformer.wte.weight
    ids = torch.ones(1, 4, dtype=torch.long, device="cuda")
    model.cuda()(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters()).step()
    return model


def tensors():
    return OrderedDict(
        weight=torch.ones(600, 600),
        scale=torch.ones(3),
        order=torch.arange(6).view(2, 3).T.contiguous(),
    )


def weights_in(folder):
    files = (path for path in Path(folder).rglob("*") if ".no_exist" not in path.parts)
    return [path.name for path in files if path.suffix in (".safetensors", ".bin")]


def is_assumed(report, text):
    assert report.findings == []
    return any(text in line for line in report.assumptions)


@pytest.mark.parametrize("form", ["whole", "shards", "pickle"])
def test_a_model_trains_without_its_weights_and_a_real_load_then_gets_them(server, form):
    real = small_model()
    real.save_pretrained(server.folder, max_shard_size="2MB" if form == "shards" else "1GB")
    if form == "pickle":
        (server.folder / "model.safetensors").unlink()
        torch.save(real.state_dict(), server.folder / "pytorch_model.bin")
    assert is_assumed(dry_run(train), FROM_HEADERS)
    assert server.sent < 300_000 and weights_in(server.cache) == []
    loaded = transformers.GPT2LMHeadModel.from_pretrained("me/model")
    assert torch.equal(loaded.lm_head.weight, real.lm_head.weight)
    server.sent = 0
    assert not is_assumed(dry_run(train), FROM_HEADERS) and server.sent < 2000


def test_a_header_that_does_not_fit_the_model_is_a_fault(server):
    small_model().save_pretrained(server.folder)
    assert dry_run(lambda: train(vocab_size=9001)).status == "failed"


@pytest.mark.parametrize("name", ["w.safetensors", "zip.bin", "old.bin"])
def test_small_integers_are_real_and_floats_are_not_zeros(server, name):
    if name == "w.safetensors":
        safetensors.save_file(tensors(), server.folder / name)
    else:
        torch.save(tensors(), server.folder / name, _use_new_zipfile_serialization="zip" in name)

    def job():
        path = hub.hf_hub_download("me/model", name)
        loaded = safetensors.load_file(path) if name == "w.safetensors" else torch.load(path)
        assert loaded["order"].tolist() == [[0, 3], [1, 4], [2, 5]]
        assert loaded["weight"].shape == (600, 600) and 0 not in loaded["scale"].tolist()

    assert is_assumed(dry_run(job), FROM_HEADERS) and server.sent < 150_000


@pytest.mark.parametrize("why", ["dataset", "no ranges", "holds code"])
def test_other_files_are_downloaded(server, why):
    torch.save(
        {**tensors(), "x": range(3)} if why == "holds code" else tensors(), server.folder / "w.pt"
    )
    server.has_ranges = why != "no ranges"

    def job():
        path = hub.hf_hub_download(
            "me/model", "w.pt", repo_type="dataset" if why == "dataset" else None
        )
        assert Path(path).read_bytes() == (server.folder / "w.pt").read_bytes()

    assert not is_assumed(dry_run(job), FROM_HEADERS)


@pytest.mark.parametrize(
    ("level", "local_dir"), [("overlay", None), ("overlay", "model"), ("landlock", "model")]
)
def test_ranks_share_a_snapshot_of_which_nothing_made_up_stays(server, level, local_dir):
    safetensors.save_file(tensors(), server.folder / "model.safetensors")
    (server.folder / "config.json").write_text("{}")
    (server.folder / "model.onnx").write_bytes(bytes(2 << 20))

    def job():
        torch.distributed.init_process_group("gloo")
        folder = [None]
        if torch.distributed.get_rank() == 0:
            folder = [hub.snapshot_download("me/model", local_dir=local_dir)]
            shutil.copy(f"{folder[0]}/model.safetensors", "copy.safetensors")
        torch.distributed.broadcast_object_list(folder)
        assert safetensors.load_file(f"{folder[0]}/model.safetensors")["order"].sum() == 15

    report, _ = supervised(job, level, ranks=2, keep_files=local_dir is not None)
    assert is_assumed(report, FROM_HEADERS) and is_assumed(report, "not downloaded: model.onnx")
    assert server.sent < 100_000 and weights_in(server.cache) == weights_in(".") == []


def test_a_job_that_needs_an_export_is_inconclusive(server):
    for name in ("config.json", "model.safetensors", "model.onnx"):
        (server.folder / name).write_text("{}")
    report = dry_run(lambda: Path(hub.snapshot_download("me/model"), "model.onnx").read_text())
    assert [finding.code for finding in report.findings] == ["missing-data"]


@pytest.mark.parametrize("form", ["config", "index", "pointer", "offline"])
def test_a_folder_without_weights_has_the_shapes_of_its_config(server, form):
    small_model().save_pretrained("model", max_shard_size="2MB" if form == "index" else "1GB")
    for file in Path("model").glob("*.safetensors"):
        file.write_text("version https://git-lfs.github.com/spec/v1\n")
        if form != "pointer":
            file.unlink()
    if form == "offline":
        shutil.copy("model/config.json", server.folder)
        hub.hf_hub_download("me/model", "config.json")
    name = "me/model" if form == "offline" else "model"
    report = dry_run(lambda: train(name, local_files_only=True))
    assert is_assumed(report, "came from its config") and report.steps == 1


def test_an_offline_job_whose_model_is_not_cached_is_inconclusive():
    report = dry_run(lambda: train(local_files_only=True))
    assert [finding.code for finding in report.findings] == ["missing-data"]


def test_a_checkpoint_that_the_job_saves_without_weights_is_a_fault():
    small_model().config.save_pretrained("model")

    def job():
        train("model").config.save_pretrained("out")
        train("model")
        train("out")

    (finding,) = dry_run(job).findings
    assert finding.code == "exception" and "directory out" in finding.message


def test_an_adapter_without_weights():
    peft = pytest.importorskip("peft")
    small_model().config.save_pretrained("model")
    peft.LoraConfig(r=2, target_modules=["c_attn"], modules_to_save=["ln_f"]).save_pretrained(
        "lora"
    )

    def job():
        base = transformers.GPT2LMHeadModel.from_pretrained("model")
        model = peft.PeftModel.from_pretrained(base, "lora", is_trainable=True)
        assert model.get_nb_trainable_parameters()[0] == 2 * (64 + 192) + 2 * 64

    assert is_assumed(dry_run(job), "the weights of lora are not here")


def test_a_diffusion_model_without_weights():
    diffusers = pytest.importorskip("diffusers")
    diffusers.AutoencoderKL().save_config("model/vae")

    def job():
        model = diffusers.AutoencoderKL.from_pretrained("model", subfolder="vae").cuda()
        assert model(torch.ones(1, 3, 8, 8, device="cuda")).sample.shape == (1, 3, 8, 8)

    assert is_assumed(dry_run(job), "the weights of model/vae are not here")
    assert os.listdir("model/vae") == ["config.json"]


def test_an_image_model_without_weights():
    timm = pytest.importorskip("timm")
    os.mkdir("model")
    timm.models._hub.save_config_for_hf(timm.create_model("test_resnet"), Path("model/config.json"))
    report = dry_run(lambda: timm.create_model("local-dir:model", pretrained=True, num_classes=3))
    assert is_assumed(report, "the weights of model are not here")
