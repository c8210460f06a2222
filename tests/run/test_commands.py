"""Shell scripts, Slurm's programs, console commands and `uv run` as launch lines."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from shapespec.core.errors import UsageError
from shapespec.run.driver.launching import slurm, uv
from shapespec.run.driver.launching.lines import launch_of
from shapespec.run.driver.scripts import run_script
from shapespec.run.isolation import guard

pytestmark = pytest.mark.skipif(
    guard.network_level(is_supervised=False) == "python", reason="programs can't be confined here"
)

SHOW = """import json, os, sys
with open(f"view-{os.environ.get('SLURM_ARRAY_TASK_ID', '')}{os.environ.get('SLURM_PROCID')}"
          f"{os.environ.get('RANK', '')}.json", "w") as file:
    json.dump({**os.environ, "argv": sys.argv[1:]}, file)
"""
# Only the first rank comes to the last barrier.
HANG = """import os, torch, torch.distributed as dist
rank = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID", 0))
world = int(os.environ.get("SLURM_NTASKS") or 1)
if world > 1:
    dist.init_process_group("nccl", rank=rank, world_size=world)
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    model(torch.randn(4, 8, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
if world > 1 and rank == 0:
    dist.barrier()
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "CUDA_VISIBLE"))]:
        monkeypatch.delenv(name)
    Path("show.py").write_text(SHOW)
    Path("hang.py").write_text(HANG)


def script(text, name="job.sh"):
    Path(name).write_text(f"#!/bin/bash\n{text}\n")
    return name


def views():
    return [json.loads(path.read_text()) for path in sorted(Path().glob("view-*.json"))]


def found(report):
    return [(f.code, f.file and os.path.basename(f.file), f.line) for f in report.findings]


def test_a_batch_script_gives_each_task_its_place():
    script(
        "#SBATCH -N 2 --ntasks-per-node=2  # a comment\n#SBATCH --gres gpu:a100:2\n"
        "#SBATCH -p gpu\nset -euo pipefail\n#SBATCH --nodes 9\n"
        "module load cuda\nsource /no/such/cluster/bin/activate\nconda activate llm\n"
        "pip install -q no-such-package\n"
        'export HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)\n'
        "export GPUS=$(nvidia-smi -L | wc -l) PYTHONPATH=.\n"
        'srun --label --cpu-bind none python -u show.py "$1"'
    )
    report = run_script("sbatch", ["--job-name=mine", "job.sh", "two words"])
    names = "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS", "SLURM_GPUS_ON_NODE"
    assert ["".join(view[name] for name in names) for view in views()] == [
        "00042",
        "11042",
        "20142",
        "31142",
    ]
    shared = [views()[3][name] for name in ("HEAD", "GPUS", "SLURM_JOB_NAME", "argv")]
    assert shared == ["127.0.0.1", "2", "mine", ["two words"]]
    assert found(report) == [("nothing-checked", None, None)]
    notes = "\n".join(report.assumptions)
    assert all(text in notes for text in ("/no/such/cluster", "conda activate", "pip install"))


@pytest.mark.parametrize(
    "line", ["srun python hang.py", "srun bash -c 'RANK=$SLURM_PROCID PYTHONPATH=. python hang.py'"]
)
def test_tasks_meet_as_ranks(line):
    report = run_script("bash", [script(f"#SBATCH --ntasks 2\n{line}\necho finished")])
    assert found(report) == [("collective-mismatch", "hang.py", 13)]


def test_ranks_that_never_meet_are_inconclusive():
    report = run_script("hang.py", ranks=2)
    assert report.status == "inconclusive" and "never met" in report.findings[0].message


def test_one_rank_gets_a_rank_s_variables():
    run_script("show.py", ranks=1)
    assert [(view["LOCAL_RANK"], view["WORLD_SIZE"]) for view in views()] == [("0", "1")]


def test_a_launcher_on_each_node_runs_each_rank_once():
    launcher = "torchrun --nnodes 2 --nproc_per_node gpu --node_rank $SLURM_NODEID show.py"
    script(f"#SBATCH -N2 --gpus-per-node=2\nsrun bash -c 'echo >>count; {launcher}'")
    run_script("sbatch", ["job.sh"], keep_files=True)
    assert [view["RANK"] for view in views()] == list("0123")
    assert Path("count").read_text() == "\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("-N 1", "would wait for 2 nodes"), ("-N 2 --ntasks-per-node 8", "launcher 16 times")],
)
def test_a_launcher_that_does_not_fit_its_job_is_an_error(flags, cause):
    script(f"#SBATCH {flags}\nsrun torchrun --nnodes 2 --nproc_per_node 8 show.py")
    report = run_script("sbatch", ["job.sh"])
    assert found(report) == [("collective-mismatch", "job.sh", 3)]
    assert cause in report.findings[0].message


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_an_array_runs_its_ends_and_a_job_that_submits_itself_ends(newline):
    text = "\ufeff#!/bin/bash\n#SBATCH --array=2-9:3%2\npython show.py\nsbatch job.sh\n"
    Path("job.sh").write_text(text, newline=newline)
    run_script("job.sh")
    assert [view["SLURM_ARRAY_TASK_ID"] for view in views()] == ["2", "8"]


@pytest.mark.parametrize(
    ("last", "code"),
    [
        ("rm precious", None),
        ("cp final.pt release.pt", "exception"),
        ("no-such-program final.pt", "unsupported"),
        ("cp precious /no-such-mount/runs/", "missing-data"),
    ],
)
def test_the_shell_s_ending_is_judged_on_its_line(last, code):
    Path("precious").write_text("kept")
    Path("tiny.py").write_text("import jax.numpy as jnp\njnp.ones((4096, 4096)).sum()")
    report = run_script(script(f"set -e\npython tiny.py\n{last}"))
    assert found(report) == ([(code, "job.sh", 4)] if code else [])
    assert Path("precious").read_text() == "kept"


def test_a_command_s_programs_reach_nothing():
    import socket

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        line = f"echo submit > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        report = run_script("bash", [script(line)])
        with pytest.raises(BlockingIOError):
            server.accept()
    assert report.status == "inconclusive" and report.details["held_back"]


def test_bash_behaves_as_without_the_dry_run():
    Path("options.sh").write_text('declare -A seen=([first]="$1"); shift\n')
    script(
        'set -eu\nsource options.sh\nmkdir -p "a b" && echo "$_ ${seen[first]} $*" >"$OUT"\n'
        'false | true && echo "${PIPESTATUS[*]}" >>"$OUT"\nfalse || echo $? >>"$OUT"\n'
        '. ./absent.sh 2>/dev/null && echo sourced >>"$OUT"\necho end >>"$OUT"\n'
        'a() { :; }; b() { trap "echo left >>$OUT" RETURN; a; }; b'
    )
    subprocess.run(["env", "OUT=real", "bash", "job.sh", "x", "y"])
    run_script("OUT=dry", ["bash", "job.sh", "x", "y"])
    assert Path("dry").read_text() == Path("real").read_text() != ""


def test_a_shell_is_refused_where_nothing_confines_it(monkeypatch):
    monkeypatch.setenv("SHAPESPEC_GUARD", "python")
    with pytest.raises(UsageError, match="only Linux"):
        run_script("bash", [script("touch made")])
    assert not Path("made").exists()


def test_a_console_command_s_package_is_the_user_s_code():
    from shapespec.run.driver.launching.search_path import code_of

    launch = launch_of("pytest", ["--version"])
    assert launch.target == os.path.join(sysconfig.get_path("scripts"), "pytest")
    assert launch.is_command and not launch.is_program
    assert [Path(root).name for root in code_of(launch.target)] in (["pytest"], ["_pytest"])


def test_uv_run_takes_the_project_s_environment(tmp_path):
    Path(".env").write_text("\ufeffA='b c'\r\n")
    words = ["run", "--with", "rich", "--env-file=.env", "--frozen", "show.py", "--with", "x"]
    launch = launch_of("uv", words)
    assert (launch.target, launch.arguments) == ("show.py", ["--with", "x"])
    assert launch.environment == {"A": "b c"} and uv.read(["sync"]) is None
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/python").symlink_to(sys.executable)
    assert uv.read(words).variables["PATH"].startswith(str(tmp_path / ".venv"))


@pytest.mark.parametrize(
    ("words", "tasks", "gpus"),
    [
        ("", (1,), 0),
        ("-n5 -N2", (3, 2), 0),
        ("--ntasks 16 --tasks-per-node 8 --gpus-per-task=1", (8, 8), 8),
        ("--nodes=2-4 -G h100:16 --exclusive", (1, 1, 1, 1), 4),
        ("--gpus-per-node=0", (1,), 0),
        ("--gres=lscratch:10,gpu", (1,), 1),
    ],
)
def test_flags_give_the_allocation(words, tasks, gpus):
    allocation = slurm.SlurmJob.of(slurm.read_flags(words.split(), "sbatch")[0])
    assert (allocation.tasks, allocation.gpus) == (tasks, gpus)


def test_srun_outside_a_job_gives_its_launcher_the_nodes_that_it_wants():
    launch = launch_of("srun", ["torchrun", "--nnodes", "2", "--nproc_per_node", "4", "show.py"])
    assert launch.world.variables(launch.world.place_of(5))["SLURM_PROCID"] == 1


@pytest.mark.parametrize("first", ["#!/bin/bash -l", "#!/bin/sh", "#!/usr/bin/env -S bash -x", "#"])
def test_a_script_as_people_write_it(first):
    Path("a b").mkdir()
    Path("a b/setup.sh").write_text("source /no/such/conda.sh\nexport PATH=/usr/bin:/bin:$PATH\n")
    Path("a b/job.sh").write_text(
        f"{first}\n#SBATCH --gpus=2 --ntasks-per-gpu=1\nset -eu\n"
        'eval "$(conda shell.bash hook)"\nsrun --version\n'
        "export FIRST=$(python3 -c 'import sys; print(sys.prefix)')\n"
        "prepare() { . /no/such/activate; source 'a b/setup.sh'; pip install no-such-package; }\n"
        f"main() {{ prepare; (exec srun '{sys.executable}' show.py \"$@\") 2>&1 | tee log; }}\n"
        'main "$@"\n'
    )
    report = run_script("bash", ["-x", "a b/job.sh", "c d"])
    assert [(view["argv"], view["FIRST"]) for view in views()] == [(["c d"], sys.prefix)] * 2
    assert ("Slurm would refuse" in "".join(report.assumptions)) == (first == "#")


def test_a_failure_is_on_its_line_in_a_function_and_under_an_exit_trap():
    text = "clean() {\n  :\n}\ntrap clean EXIT\nmain() {\n  false\n  true\n}\nmain\n"
    Path("job.sh").write_text(f"#!/bin/bash -e\n{text}")
    assert found(run_script("job.sh")) == [("nothing-checked", "job.sh", 7)]


@pytest.mark.parametrize(
    "line", ["/no/such/env/bin/python hang.py | cat", "no-such-mpirun python", "python absent.py"]
)
def test_a_job_that_never_started_is_not_ok_for_the_check_before_it(line):
    check = "python -c 'import jax.numpy as jnp; jnp.ones((4096, 4096)).sum()'"
    report = run_script(script(f"{check}\n{line}\necho finished"))
    assert found(report) == [("unsupported", "job.sh", 3)]


def test_a_job_in_the_background_is_waited_for():
    Path("bad.py").write_text("raise ValueError")
    report = run_script(script("nohup python bad.py >log 2>&1 &"))
    assert found(report) == [("exception", "bad.py", 1)]


def test_nodes_with_one_number_never_meet(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    with pytest.raises(UsageError, match="same --node_rank 0"):
        launch_of("srun", ["torchrun", "--nnodes=2", "--node_rank=0", "show.py"])
    for line in ("torchrun --rdzv_backend=c10d", "-N1 torchrun --node_rank=1"):
        assert launch_of("srun", [*line.split(), "--nnodes=2", "show.py"]).world.size == 2


@pytest.mark.parametrize("srun", ["srun", ""])
def test_a_launcher_has_only_the_gpus_of_its_job(srun):
    Path("pick.py").write_text(
        "import os, torch\ntorch.cuda.set_device(int(os.getenv('LOCAL_RANK')))"
    )
    script(f"#SBATCH --gres=gpu:1\n{srun} torchrun --nproc_per_node 2 pick.py")
    report = run_script("sbatch", ["job.sh"])
    assert found(report) == [("device-mismatch", "pick.py", 2)]
    assert "no more ranks" in report.findings[0].help


def test_a_command_s_report_has_the_job_s_shapes_and_no_helper_s_code():
    pytest.importorskip("accelerate")
    Path("tiny.py").write_text("import jax.numpy as jnp\nx = jnp.ones((4096, 4096))")
    name = script("set -e\naccelerate env --help\npython tiny.py")
    report = run_script(name, notes_shapes=True)
    assert [entry["name"] for entry in report.details["shapes"]] == ["x"]
    assert report.status == "ok" and not report.sections.get("not reached")


def test_a_job_that_looks_for_its_checkpoint_through_fsspec_is_restarted():
    pytest.importorskip("fsspec")
    Path("resume.py").write_text(
        "import contextlib, fsspec, torch\n"
        'with contextlib.suppress(FileNotFoundError), fsspec.open("last.pt") as file:\n'
        '    torch.load(file)["epoch"]\n'
        f'{HANG}torch.save(model.state_dict(), "last.pt")\n'
    )
    assert found(run_script("resume.py")) == [("exception", "resume.py", 3)]
