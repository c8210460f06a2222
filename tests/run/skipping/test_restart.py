import sys

import pytest

from tests.run.skipping.jobs import fault, run

pytestmark = pytest.mark.usefixtures("too_long_to_run_whole")

RESUMING = """
    optimizer = torch.optim.Adam(model.parameters())
    start = 0
    if os.path.exists("last.pt"):
        saved = torch.load("last.pt", map_location="cpu")
        {}
        start = saved["step"]
    for step in range(start + 1, 3001):
        loss = train()
        if step % 1000 == 0:
            state = {{"model": model.state_dict(), "adam": optimizer.state_dict(), "step": step}}
            torch.save(state, "last.pt")
    print(loss.item())
"""
LOAD = "model.load_state_dict(saved['model']); optimizer.load_state_dict(saved['adam'])"


@pytest.mark.parametrize("guarded", [True, False])
def test_a_job_that_resumes_is_started_again_and_leaves_no_file(tmp_path, guarded):
    report = run(tmp_path, RESUMING.format(LOAD), protect_files=guarded)
    assert report.findings == [] and report.steps == 20
    assert report.summary.startswith("ran to")
    assert str(report).endswith("of 3,000 steps, the save, the end and a restart")
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_a_fault_in_the_resuming_branch_is_one_on_restart(tmp_path):
    body = RESUMING.format("optimizer.load_state_dict(saved['optimizer'])  # FAULT")
    assert "on restart" in fault(run(tmp_path, body))
    assert run(tmp_path, body, late=False).findings == []


def test_the_restart_trains_on_from_a_checkpoint_before_the_end(tmp_path):
    moved = "model.cpu(); optimizer.load_state_dict(saved['adam']); model.cuda()"
    (found,) = run(tmp_path, RESUMING.format(moved)).findings
    assert found.code == "device-mismatch" and "on restart" in found.message


def test_the_newest_of_a_folder_s_checkpoints_is_picked_up(tmp_path):
    body = """
        import glob
        os.makedirs("out", exist_ok=True)
        for path in glob.glob("out/step_*.pt"):
            int(path.split("_")[1])  # FAULT
        for step in range(1, 3001):
            train()
            if step % 1000 == 0:
                torch.save(model.state_dict(), f"out/step_{step}.pt")
    """
    assert "on restart" in fault(run(tmp_path, body))


def test_a_job_that_refuses_to_overwrite_its_results_is_not_at_fault(tmp_path):
    body = """
        if os.path.exists("model.pt"):
            raise SystemExit("model.pt is there already")
        train()
        torch.save(model.state_dict(), "model.pt")
    """
    report = run(tmp_path, body)
    assert report.findings == [] and not report.coverage["restarted"]


def test_a_job_that_looks_for_nothing_starts_once(tmp_path, capsys):
    body = """
        print("start")
        if not os.path.exists("out"):
            os.makedirs("out")
        train()
        torch.save(model.state_dict(), "out/model.pt")
    """
    run(tmp_path, body)
    assert capsys.readouterr().out.count("start") == 1


def test_all_ranks_start_again(tmp_path):
    body = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        start = 0
        if os.path.exists("last.pt"):
            start = torch.load("last.pt")["step"]
            if dist.get_rank() == 0:
                {}  # FAULT
        for step in range(start + 1, 3001):
            train()
            dist.all_reduce(torch.ones(1))
            if step % 1000 == 0 and dist.get_rank() == 0:
                torch.save(dict(step=step, model=model.state_dict()), "last.pt")
    """
    report = run(tmp_path, body.format("pass"), ranks=2)
    assert report.findings == [] and report.coverage["restarted"]
    assert run(tmp_path, body.format("dist.barrier()"), ranks=2).status == "failed"


def test_a_package_with_a_folder_that_has_no_init_is_imported_again(tmp_path):
    (tmp_path / "project" / "layers").mkdir(parents=True)
    (tmp_path / "project" / "__init__.py").write_text("from project.layers import norm\n")
    (tmp_path / "project" / "layers" / "norm.py").write_text("EPSILON = 1e-5\n")
    body = "\n    import project.layers.norm; project.layers.norm.EPSILON" + RESUMING.format(LOAD)
    assert run(tmp_path, body).summary.endswith("and a restart")
    assert not any(name.startswith("project") for name in sys.modules)


@pytest.mark.parametrize("start", ["raise ValueError('this has been run')", "pass"])
def test_no_restart_is_claimed_or_blamed_where_nothing_is_loaded(tmp_path, start):
    body = f"""
        if os.path.exists("run"):
            {start}
        os.makedirs("run", exist_ok=True)
        print(end="")
        for step in range(1, 3001):
            train()
            if step % 1000 == 0:
                torch.save(model.state_dict(), "run/last.pt")
    """
    report = run(tmp_path, body)
    assert report.findings == [] and not report.coverage["restarted"]


def test_a_step_that_only_makes_the_optimizer_s_state_does_not_end_the_restart(tmp_path):
    body = RESUMING.format("saved['steps']  # FAULT").replace(
        "        saved =", "        optimizer.step()\n        saved ="
    )
    assert "on restart" in fault(run(tmp_path, body))


def test_a_restart_keeps_the_warnings_that_sum_up_the_first_start(tmp_path):
    body = """
        if os.path.exists("last.pt"):
            model.load_state_dict(torch.load("last.pt"))
        for step in range(3000):
            model(torch.randn(2, 4).cuda()).sum().backward()
            optimizer.step()
            if step % 500 == 499: torch.save(model.state_dict(), "last.pt")
    """
    report = run(tmp_path, body)
    assert report.coverage["restarted"] and len(report.findings) == 1
    assert "would happen" not in report.findings[0].message
