"""The line that starts the real job gives the world, and each rank its variables."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shapespec.cli.main import main
from shapespec.core.errors import UsageError
from shapespec.run.driver.launching.lines import launch_of
from shapespec.run.driver.scripts import run_script

# Each rank leaves its view in a file, which stays since the job makes no tensor.
SHOW = """import json, os, sys
with open(f"{os.environ.get('OUT', 'dry')}-{os.environ.get('RANK')}.json", "w") as file:
    json.dump({**os.environ, "argv": sys.argv[1:]}, file)
"""
FSDP = """compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 2
num_processes: 4
machine_rank: 0
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_offload_params: true
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    Path("train.py").write_text(SHOW)


def views(prefix="dry"):
    return [json.loads(path.read_text()) for path in sorted(Path().glob(f"{prefix}-*.json"))]


def run(line, *flags):
    assert main(["run", *flags, "--", *line.split()]) == 0
    return views()


def test_each_rank_gets_what_the_real_torchrun_sets(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    words = (
        "--standalone --local_addr 127.0.0.1 --nproc_per_node 2 --max_restarts=1 train.py -m --lr 3"
    )
    command = [sys.executable, "-m", "torch.distributed.run", *words.split()]
    subprocess.run(["env", "OUT=real", *command], check=True, capture_output=True)
    random = {"OUT", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "_"}
    random |= {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE"}
    ours = run(f"OUT=dry torchrun {words}")
    for real, dry in zip(views("real"), ours, strict=True):
        launcher = {
            n for n in real if n.startswith(("TORCHELASTIC", "TORCH_NCCL", "ROLE", "GROUP"))
        }
        launcher |= {
            "RANK",
            "LOCAL_RANK",
            "WORLD_SIZE",
            "LOCAL_WORLD_SIZE",
            "OMP_NUM_THREADS",
            "argv",
        }
        assert launcher <= dry.keys()
        assert {n: dry[n] for n in launcher - random} == {n: real[n] for n in launcher - random}


@pytest.mark.parametrize(
    ("line", "nodes"),
    [
        ("torchrun --nproc_per_node 8 train.py", (8,)),
        ("/opt/bin/torchrun --nproc-per-node=2 --nnodes=1:3 --rdzv_id 7 train.py", (2, 2, 2)),
        ("torchrun --standalone --nproc-per-node gpu train.py", (8,)),
        ("PET_NPROC_PER_NODE=2 torchrun -t3 -r3 train.py", (2,)),
        ("torchrun --nproc-per-node cpu train.py", (os.cpu_count(),)),
        ("CUDA_VISIBLE_DEVICES=0,3 torchrun --nproc_per_node auto train.py", (2,)),
        ("env PET_NNODES=2 torchrun -r 3 train.py", (1, 1)),
        ("python3.11 -u -W ignore -m torch.distributed.run --nproc_per_node 3 train.py", (3,)),
        ("deepspeed train.py", (8,)),
        ("deepspeed --num_nodes 2 --num_gpus=4 train.py", (4, 4)),
        ("deepspeed --include localhost:1,2 train.py", (2,)),
        ("deepspeed -H hosts train.py", (4, 2)),
        ("deepspeed --hostfile hosts --exclude a:0@b train.py", (3,)),
        ("accelerate launch --num_processes 1 train.py", (1,)),
        ("accelerate launch --multi_gpu --num_processes 6 --num_machines 2 train.py", (3, 3)),
        ("accelerate-launch --config_file fsdp.yaml --num_processes 8 train.py", (4, 4)),
    ],
)
def test_the_world_comes_from_the_launcher_s_flags(line, nodes):
    Path("hosts").write_bytes(b"\xef\xbb\xbfa slots=4\r\n# spare\r\n\r\nb slots=2\r\n")
    Path("fsdp.yaml").write_text(FSDP)
    first, *rest = line.split()
    launch = launch_of(first, [*rest, "--lr", "2", "-m"])
    assert (launch.world.nodes, launch.target) == (nodes, "train.py")
    assert list(launch.arguments) == ["--lr", "2", "-m"]


def test_nodes_have_their_own_local_ranks_and_gpus():
    check = "import torch, torch.distributed as d\nassert torch.cuda.device_count() == 2\n"
    check += "d.init_process_group('nccl')\ntorch.cuda.set_device(int(os.environ['LOCAL_RANK']))\n"
    Path("train.py").write_text(f"{SHOW}{check}d.all_reduce(torch.ones(1).cuda())")
    seen = run("torchrun --nnodes 2 --nproc_per_node 2 train.py", "--keep-files")
    assert [v["GROUP_RANK"] + v["LOCAL_RANK"] for v in seen] == ["00", "01", "10", "11"]


def test_one_rank_under_a_launcher_has_its_variables():
    assert [view["WORLD_SIZE"] for view in run("torchrun -m train")] == ["1"]


def test_plain_python_sets_nothing():
    (view,) = run("python -u train.py --lr 3")
    assert view["argv"] == ["--lr", "3"] and "RANK" not in view


@pytest.mark.parametrize(
    ("line", "argv"),
    [
        ("deepspeed --num_gpus 2 train.py x", ["--local_rank=1", "x"]),
        ("deepspeed --num_gpus 2 --no_local_rank train.py x", ["x"]),
        ("python -m torch.distributed.launch --nproc_per_node 2 train.py", ["--local-rank=1"]),
    ],
)
def test_some_launchers_pass_the_local_rank(line, argv):
    assert run(line)[1]["argv"] == argv


def test_accelerate_reads_its_config_file():
    Path("fsdp.yaml").write_text(FSDP, "utf-8-sig", newline="\r\n")
    view = run("accelerate launch --config_file fsdp.yaml train.py", "--only-ranks", "3")[0]
    names = "GROUP_RANK", "ACCELERATE_MIXED_PRECISION", "ACCELERATE_USE_FSDP", "FSDP_OFFLOAD_PARAMS"
    assert [view[name] for name in names] == ["1", "bf16", "true", "true"]


def test_a_launcher_as_the_target_never_really_trains(capsys):
    Path("old.pt").write_text("precious")
    Path("train.py").write_text(
        "import torch\nopen('old.pt', 'w')\ntorch.nn.Linear(8, 8).cuda()(torch.ones(8))"
    )
    assert (
        main(["run", "/opt/bin/accelerate", "--", "launch", "--num_processes=1", "train.py"]) == 1
    )
    assert "device-mismatch" in capsys.readouterr().out and Path("old.pt").read_text() == "precious"


def test_configured_scripts_take_launch_lines(capsys):
    Path("train.py").write_text("import os\nassert os.environ['GROUP_RANK'] == '0'")
    Path("pyproject.toml").write_text(
        '[tool.shapespec.scripts]\njob = "torchrun --nnodes 2 train.py"'
    )
    assert main(["check"]) == 1 and "1 of 2 ranks (1) fails" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-- srun -N x python train.py", "--nodes must be"),
        ("-- torchrun --nproc_per_node 0 train.py", "--nproc_per_node must be"),
        ("-- torchrun --nproc_per_node 999999 --nnodes 999999 train.py", "at most"),
        ("-- torchrun --nproc_per_node 2", "script"),
        ("-- torchrun --bogus=1 train.py", "--bogus"),
        ("-- torchrun --no_python train.sh", "--no_python"),
        ("-- torchrun absent.py", "can't read absent.py"),
        ("--ranks 4 -- torchrun --nproc_per_node 2 train.py", "starts 2 ranks"),
        ("-- python", "no script"),
        ("-- A=1", "no command"),
        ("-- deepspeed -H train.py train.py", "slots=8"),
        ("-- deepspeed --include a:x train.py", "hosts are chosen"),
        ("-- accelerate config", "only `accelerate launch`"),
        ("-- accelerate launch --config_file absent.yaml train.py", "absent.yaml"),
        ("-- accelerate launch --num_processes x train.py", "--num_processes"),
    ],
)
def test_a_wrong_line_gets_one_plain_message(line, cause, capsys):
    assert main(["run", *line.split()]) == 2
    assert cause in capsys.readouterr().err


def test_an_unknown_guard_level_is_refused(monkeypatch):
    from shapespec.run.isolation.guard import levels_to_try

    monkeypatch.setenv("SHAPESPEC_GUARD", "none")
    with pytest.raises(UsageError, match="overlay, landlock, python"):
        levels_to_try()


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its torchrun has no such flag")
def test_a_virtual_local_rank_sees_one_gpu():
    Path("train.py").write_text(
        "import os, torch, torch.distributed as dist\n"
        "assert (os.environ['LOCAL_RANK'], torch.cuda.device_count()) == ('0', 1)\n"
        "assert os.environ['CUDA_VISIBLE_DEVICES'] == '35'[int(os.environ['RANK'])]\n"
        "dist.init_process_group('nccl')\n"
        "dist.all_reduce(torch.ones(1, device='cuda:0'))"
    )
    words = ["torchrun", "--nproc-per-node=2", "--virtual-local-rank", "train.py"]
    assert run_script("CUDA_VISIBLE_DEVICES=3,5", words).findings == []
