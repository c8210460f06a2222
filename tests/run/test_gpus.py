import os
import subprocess
import sys

import pytest
import torch

from shapespec import dry_run
from shapespec.core.errors import UsageError
from shapespec.report.gpus import GPUS


def codes(job, **options):
    return [(found.severity, found.code) for found in dry_run(job, **options).findings]


def take(gib):
    return lambda: torch.empty(gib << 30, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize(
    ("gib", "options", "expected"),
    [
        (50, {"gpu": "a100-40gb"}, "error"),
        (50, {"gpu": "A100"}, None),
        (50, {"gpu": "t4", "max_memory": "60GiB"}, None),
        (100, {"gpu": "h200"}, None),
        (100, {}, "warning"),
        (79, {}, None),
    ],
)
def test_the_card_s_memory_is_the_limit(gib, options, expected):
    assert codes(take(gib), **options) == [(expected, "out-of-memory")] * bool(expected)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(UsageError, match=r"unknown GPU 'h1000'.*h100, .*rtx4090"):
        dry_run(take(1), gpu="h1000")


@pytest.mark.parametrize("name", ["t4", "h100"])
def test_torch_and_nvidia_smi_agree_with_the_table(name):
    card, seen, path = GPUS[name], {}, os.environ["PATH"]

    def job():
        facts = torch.cuda.get_device_properties(0)
        seen["torch"] = facts.name, facts.total_memory >> 20, f"{facts.major}.{facts.minor}"
        query = "nvidia-smi --query-gpu=name,memory.total,compute_cap --format=csv,noheader,nounits"
        seen["smi"] = subprocess.check_output(query, shell=True, text=True)
        seen["bf16"] = torch.cuda.is_bf16_supported(including_emulation=False)
        assert torch.cuda.mem_get_info()[1] == card.memory
        assert torch.cuda.get_device_capability() == card.capability
        assert card.name in subprocess.check_output(["nvidia-smi", "-L"], text=True)

    assert codes(job, gpu=name) == [] and os.environ["PATH"] == path
    assert seen["torch"][0] == card.name and seen["bf16"] == (name == "h100")
    assert seen["smi"] == "{}, {}, {}\n".format(*seen["torch"])


def test_nvml_agrees():
    pynvml = pytest.importorskip("pynvml")

    def job():
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByIndex(0)
        assert pynvml.nvmlDeviceGetMemoryInfo(handle).total == GPUS["l4"].memory
        with pytest.raises(pynvml.NVMLError):
            pynvml.nvmlDeviceGetFanSpeed(handle)

    assert codes(job, gpu="l4") == []


def test_jax_s_devices_agree():
    import jax

    def job():
        device = jax.devices()[0]
        assert (device.platform, device.device_kind) == ("gpu", GPUS["h100"].name)
        jax.jit(lambda x: x + 1)(jax.numpy.ones(3))

    assert codes(job, gpu="h100") == [] and jax.devices()[0].platform == "cpu"


def in_float8():
    x, one = (
        torch.ones(32, 32, device="cuda").to(torch.float8_e4m3fn),
        torch.ones((), device="cuda"),
    )
    torch._scaled_mm(x, x.t(), one, one, out_dtype=torch.bfloat16)


def in_bfloat16():
    with torch.autocast("cuda", torch.bfloat16):
        torch.nn.Linear(4, 4).cuda()(torch.ones(2, 4, device="cuda"))


def with_flash():
    query = torch.ones(1, 2, 8, 16, device="cuda").half()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        torch.nn.functional.scaled_dot_product_attention(query, query, query)


@pytest.mark.parametrize(
    ("job", "has_it", "lacks_it", "finding"),
    [
        (in_float8, "l4", "a100", ("error", "dtype-mismatch")),
        (in_bfloat16, "a100", "v100", ("warning", "emulated-dtype")),
        (with_flash, "rtx3090", "t4", ("error", "dtype-mismatch")),
    ],
)
def test_a_feature_is_there_only_on_cards_that_have_it(job, has_it, lacks_it, finding):
    assert codes(job) == codes(job, gpu=has_it) == []
    # Recent CUDA builds have no code at all for a V100.
    assert [each for each in codes(job, gpu=lacks_it) if each[1] != "no-kernel-image"] == [finding]


def test_the_settings_name_and_describe_a_card(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (
        '[tool.shapespec]\ngpu = "mine"\n[tool.shapespec.gpus.mine]\nlike = "l4"\nmemory = "8GiB"'
    )
    (tmp_path / "pyproject.toml").write_text(text)
    assert codes(take(9)) == [("error", "out-of-memory")] and codes(take(9), gpu="l4") == []
    (tmp_path / "pyproject.toml").write_text(text + "\ncapability = 'new'")
    with pytest.raises(UsageError, match=r"gpus.mine.capability must look like"):
        dry_run(take(1))


def test_the_flag(tmp_path):
    (tmp_path / "job.py").write_text("import os\nos.system('nvidia-smi')")
    command = [sys.executable, "-m", "shapespec", "run", "job.py", "--gpu", "b200"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "NVIDIA B200" in done.stdout + done.stderr
