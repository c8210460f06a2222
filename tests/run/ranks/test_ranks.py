import itertools
import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import init_process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

from shapespec import ShapeSpecError, dry_run


def join():
    init_process_group("nccl")  # bound before the run, and still fake
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return dist.get_rank()


def train(model, steps=2, width=64):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in itertools.islice(itertools.count(), steps):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            model(torch.randn(4, 8, width, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


def clean(job, **options):
    report = dry_run(job, **options)
    assert report.findings == [], str(report)
    return report


def test_ranks_that_fail_alike_are_told_together():
    def job():
        if join() >= 2:
            torch.zeros(3).view(2)

    (finding,) = dry_run(job, ranks=4).findings
    assert finding.ranks == (2, 3)
    assert "2 of 4 ranks (2-3) fail at" in finding.message


def test_chosen_ranks_of_a_large_world():
    def job():
        assert join() in (0, 1023) and dist.get_world_size() == 1024
        assert dist.get_backend() == "nccl" and torch.cuda.device_count() == 8
        dist.barrier()

    report = clean(job, ranks=1024, only_ranks="0,1023")
    assert report.ranks["run"] == [0, 1023]
    assert any("ranks 0, 1023 of 1024" in text for text in report.assumptions)


@pytest.mark.parametrize("choice", ["", "4", "3-1", "one", [-1]])
def test_bad_choice_of_ranks(choice):
    with pytest.raises(ShapeSpecError, match="rank"):
        dry_run(lambda: None, ranks=4, only_ranks=choice)


def test_the_step_budget_is_no_mismatch():
    def job():
        join()
        train(DDP(nn.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(8)).cuda()), steps=None)

    assert clean(job, ranks=2, steps=3).steps == 3


def test_an_extra_collective_shows_in_an_endless_loop():
    def job():
        rank, model = join(), mlp().cuda()
        optimizer = torch.optim.SGD(model.parameters())
        while True:
            dist.all_reduce(torch.ones(1, device="cuda"))
            if rank == 0:
                dist.all_reduce(torch.ones(1, device="cuda"))
            optimizer.step()

    (finding,) = dry_run(job, ranks=2).findings
    assert finding.code == "collective-mismatch"
    assert all("test_ranks.py:" in note for note in finding.notes)


def test_join_allows_uneven_inputs():
    def job():
        rank = join()
        model = DDP(mlp().cuda())
        with model.join():
            train(model, steps=2 + rank)

    clean(job, ranks=2)


def test_subgroups_and_batched_transfers():
    def job():
        rank = join()
        halves = [dist.new_group([0, 1]), dist.new_group([2, 3])]
        dist.all_reduce(torch.ones(2 + rank // 2, device="cuda"), group=halves[rank // 2])
        data = torch.ones(3, device="cuda")
        ring = (
            dist.P2POp(dist.isend, data, (rank + 1) % 4),
            dist.P2POp(dist.irecv, data, (rank - 1) % 4),
        )
        for work in dist.batch_isend_irecv(list(ring)):
            work.wait()
        dist.all_to_all_single(torch.empty(8, device="cuda"), torch.ones(8, device="cuda"))
        dist.reduce_scatter(data, [data.clone() for _ in range(4)])
        dist.gather(data, [data.clone() for _ in range(4)] if rank == 0 else None)
        dist.scatter(data, [data.clone() for _ in range(4)] if rank == 0 else None)
        dist.reduce(data, 0)

    clean(job, ranks=4)


def test_nccl_refuses_host_tensors():
    def job():
        join()
        dist.all_reduce(torch.ones(1))

    assert [f.code for f in dry_run(job, ranks=2).findings] == ["device-mismatch"]


def test_a_received_value_is_the_one_that_was_sent():
    def job():
        size = torch.tensor([4 + join()], device="cuda")
        dist.broadcast(size, 0)
        assert size.item() == 4

    assert dry_run(job, ranks=2).status == "ok"


def test_objects_and_checkpoints_from_the_first_rank_arrive(tmp_path):
    def job():
        rank = join()
        path = [str(tmp_path / "model.pt") if rank == 0 else None]
        dist.broadcast_object_list(path)
        if rank == 0:
            torch.save(mlp().state_dict(), path[0])
        dist.barrier()
        mlp().load_state_dict(torch.load(path[0]))
        dist.all_gather_object(everyone := [None] * 3, {"rank": rank})
        assert everyone[2] == {"rank": 2}

    clean(job, ranks=3)
    assert list(tmp_path.iterdir()) == []


def test_spawn_runs_each_rank():
    def worker(rank, world):
        dist.init_process_group("nccl", "tcp://127.0.0.1:29500", rank=rank, world_size=world)
        if rank == 0:
            dist.barrier()

    def job():
        torch.multiprocessing.spawn(worker, (2,), nprocs=2)

    assert dry_run(job, ranks=2).status == "failed"
    assert any("--ranks 2" in text for text in clean(job).assumptions)
    assert not dist.is_initialized()


def test_fsdp2_shards_the_memory():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    def job(shard=True):
        join()
        model = nn.Sequential(*(mlp(1024) for _ in range(8)))
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for part in (*model, model) if shard else ():
            fully_shard(part, mp_policy=policy)
        train(model.cuda(), width=1024)
        print(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())

    sharded = clean(job, ranks=8, only_ranks=[0, 7]).peak_bytes
    assert sharded < clean(lambda: job(False), ranks=8, only_ranks=[0]).peak_bytes / 4


def test_foreach_functions_on_a_long_list_of_dtensors():
    from torch.distributed.tensor import Shard, distribute_tensor

    def job(wrong=None):
        join()
        mesh, sizes = init_device_mesh("cuda", (2,)), range(2, 142, 2)
        shards = [distribute_tensor(torch.ones(n, device="cuda"), mesh, [Shard(0)]) for n in sizes]
        others = [shards[0] if place == wrong else x for place, x in enumerate(shards)]
        sums = torch._foreach_add(shards, others)
        assert [(len(x), len(x.to_local())) for x in sums] == [(n, n // 2) for n in sizes]
        assert torch._foreach_mul_(shards, [0.5] * len(sizes)) in (None, shards)

    clean(job, ranks=2)
    assert dry_run(lambda: job(wrong=69), ranks=2).status == "failed"


def test_tensor_parallel_dtensors():
    from torch.distributed.tensor import parallel

    def job(row_style=parallel.RowwiseParallel):
        join()
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
        plan = {"0": parallel.ColwiseParallel(), "2": row_style()}
        model = parallel.parallelize_module(mlp().cuda(), mesh["tp"], plan)
        assert model[0].weight.to_local().shape == (128, 64) and model[0].weight.is_cuda
        train(model)

    clean(job, ranks=4)
    assert dry_run(lambda: job(parallel.ColwiseParallel), ranks=4).status == "failed"


def test_ranks_that_disagree_on_keys():
    def job():
        rows = [{"ids": torch.ones(2), **({"mask": torch.ones(2)} if join() else {})}] * 4
        loader = DataLoader(rows, batch_size=2)
        for _ in loader:
            pass

    assert [f.code for f in dry_run(job, ranks=2).findings] == ["rank-batch-keys"]


def test_a_rank_that_dies_is_inconclusive():
    report = dry_run(
        lambda: os.kill(os.getpid(), 9) if os.environ["RANK"] == "1" else None, ranks=2
    )
    assert report.status == "inconclusive" and "-9" in report.findings[0].message


def test_objects_from_later_ranks_are_real_and_from_absent_ones_are_doubted():
    def job():
        rank, everyone = join(), [None] * 4
        dist.all_gather_object(everyone, f"rank {rank}")
        assert everyone == [f"rank {other}" for other in range(4)]

    clean(job, ranks=4)
    assert dry_run(job, ranks=4, only_ranks=[0]).status == "inconclusive"


def test_ranks_that_share_a_gpu_or_reduce_differently():
    def shares():
        init_process_group("nccl")
        DDP(mlp().cuda())

    def differs():
        reduction = dist.ReduceOp.MAX if join() else dist.ReduceOp.SUM
        dist.all_reduce(torch.ones(1, device="cuda"), reduction)

    assert [f.code for f in dry_run(shares, ranks=2).findings] == ["device-mismatch"]
    assert [f.code for f in dry_run(differs, ranks=2).findings] == ["collective-mismatch"]


def test_fsdp2_from_the_meta_device_to_a_sharded_checkpoint(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard

    def job():
        join()
        model = fully_shard(nn.Linear(64, 64, device="meta"))
        model.to_empty(device="cuda").reset_parameters()
        train(model)
        checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "saved")
        checkpoint.load(model.state_dict(), checkpoint_id=tmp_path / "saved")

    clean(job, ranks=2)
    assert list(tmp_path.iterdir()) == []


def test_nccl_options_and_timeouts_work_on_any_build():
    def job():
        rank = join()
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.max_ctas = 8
        group = dist.new_group([0, 1], pg_options=options)
        with warnings.catch_warnings(action="ignore"):  # deprecated in 2.14
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=5), group)
        dist.all_reduce(torch.ones(2, device=f"cuda:{rank}"), group=group)

    before = hasattr(dist, "ProcessGroupNCCL")
    clean(job, ranks=2)
    assert hasattr(dist, "ProcessGroupNCCL") == before


def test_pipeline_stages():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    def job():
        rank, data = join(), torch.ones(4, 64, device="cuda")
        stage = PipelineStage(mlp().cuda(), rank, 2, data.device)
        schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
        schedule.step(target=data) if rank else schedule.step(data)

    clean(job, ranks=2)


def test_a_received_flag_is_taken_to_be_this_ranks_own():
    def job():
        join()
        stop = torch.tensor([0], device="cuda")
        dist.broadcast(stop, 0)
        if stop.item() != 1:
            train(mlp().cuda())

    assert clean(job, ranks=2).steps == 2


def test_accelerate_on_two_ranks():
    from accelerate import Accelerator

    def job():
        accelerator, model = Accelerator(), mlp()
        loader = DataLoader(torch.ones(33, 64), 4, shuffle=True)
        parts = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
        for batch in parts[2]:
            accelerator.backward(parts[0](batch).sum())
            parts[1].step()
            parts[1].zero_grad()

    assert clean(job, ranks=2).steps == 5


def test_ranks_without_a_loader_go_into_late_code_with_those_that_have_one():
    def job():
        has_loader = join() == 0
        batches = iter(DataLoader(range(100_000), 2)) if has_loader else None
        model = nn.Linear(2, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(40_000):
            ids = next(batches).cuda() if has_loader else torch.zeros(2, dtype=int, device="cuda")
            dist.broadcast(ids, 0)
            model(ids.float()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 5:
                dist.all_gather_object(ranks := [None, None], dist.get_rank())
                assert ranks == [0, 1]

    assert clean(job, ranks=2, steps=2).coverage["complete"]


@pytest.mark.parametrize("ranks", [20, 128])
@pytest.mark.parametrize("by_hand", [False, True])
def test_no_rank_resumes_from_what_another_has_just_saved(ranks, by_hand, tmp_path):
    def job():
        rank, layer = join(), nn.Linear(4, 1).cuda()
        model = layer if by_hand else nn.parallel.DistributedDataParallel(layer)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(6):
            dist.broadcast(torch.zeros(1, device="cuda"), 0)
        assert not (tmp_path / "latest").exists()
        for _ in range(3):
            model(torch.randn(2, 4, device="cuda")).sum().backward()
            for weight in model.parameters() if by_hand else ():
                dist.all_reduce(weight.grad)
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0:
                (tmp_path / "latest").touch()

    assert dry_run(job, ranks=ranks, late=False).status == "ok"


def test_a_backward_pass_of_one_rank_alone_holds_nobody_up():
    def job():
        rank = join()
        if rank == 0:
            mlp().cuda()(torch.ones(64, device="cuda")).sum().backward()
        dist.barrier()
        names = ["run-7" if rank == 0 else None]
        dist.broadcast_object_list(names)
        assert names == ["run-7"]

    clean(job, ranks=3)
