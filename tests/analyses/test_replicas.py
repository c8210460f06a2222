from shapespec import dry_run
from tests.analyses.scripts import (
    DDP,
    RANKS,
    assert_quiet,
    cases,
    marked_finding,
    on_real_ranks,
    training,
)

AROUND = "optimizer.zero_grad()\nloss.backward()\n{}\noptimizer.step()  # step"
REDUCE = "for p in model{}.parameters():\n    dist.all_reduce(p.grad)\n    p.grad /= 2"
BY_HAND = AROUND.format(REDUCE.format(""))
OWN_SEED = "torch.manual_seed(rank)\nmodel[0].reset_parameters()\n"
FAULTS = {
    "no_wrapper": {},
    "past_the_wrapper": {"before": DDP, "forward": "loss = model.module(x).mean()"},
    "some_not_reduced": {"update": AROUND.format(REDUCE.format("[2:]"))},
    "own_seeds": {"before": OWN_SEED, "update": BY_HAND},
    "reset_after_wrapping": {"before": f"{DDP}\n{OWN_SEED}".replace("model[0]", "model.module[0]")},
    "own_rates": {"before": DDP + "\noptimizer.param_groups[0]['lr'] *= rank + 1"},
    "clipped_on_one_rank": {
        "before": DDP,
        "update": AROUND.format(
            "if not rank:\n    nn.utils.clip_grad_norm_(model.parameters(), 0.01)"
        ),
    },
}


@cases(**FAULTS)
def test_found(parts, tmp_path):
    report = dry_run(training(tmp_path, **RANKS | parts), ranks=2)
    assert "0.weight" in marked_finding(report, "replica-drift", "# step").message


def test_real_replicas_differ(tmp_path_factory):
    variants = [*FAULTS.values(), {"before": DDP}]
    jobs = [training(tmp_path_factory.mktemp("job"), **RANKS | parts) for parts in variants]
    assert on_real_ranks(jobs, "next(model.parameters())") == ["different"] * len(FAULTS) + [
        "equal"
    ]


@cases(
    ddp={
        "before": OWN_SEED + DDP + "\noptimizer = torch.optim.AdamW(model.parameters())",
        "update": AROUND.format("nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()"),
    },
    by_hand={
        "before": OWN_SEED + "for p in model.parameters():\n    dist.broadcast(p.data, 0)",
        "update": BY_HAND,
    },
    in_one_bucket={
        "update": AROUND.format(
            "gradients = [p.grad for p in model.parameters()]\n"
            "flat = torch.cat([g.flatten() for g in gradients])\ndist.all_reduce(flat)\n"
            "for g, part in zip(gradients, flat.split([g.numel() for g in gradients])):\n"
            "    g.copy_(part.view_as(g) / 2)"
        )
    },
    weights_averaged_now_and_then={
        "after_epoch": "if epoch % 50 == 49:\n    for p in model.parameters():\n"
        "        dist.all_reduce(p.data)\n        p.data /= 2"
    },
    tensor_parallel={
        "before": "loader = DataLoader(data, 16)",
        "forward": "part = model(x)\nwhole = part.detach().clone()\ndist.all_reduce(whole)\n"
        "loss = F.cross_entropy(whole + part - part.detach(), y)",
    },
    ensemble={"before": OWN_SEED + "loader = DataLoader(data, 16)"},
    sweep={"before": "optimizer.param_groups[0]['lr'] *= rank + 1"},
)
def test_quiet(parts, tmp_path):
    assert_quiet(tmp_path, ranks=2, **RANKS | parts)
