from tests.analyses.scripts import PARTS, RANKS, assert_found, assert_quiet, cases

BY_NORM = "nn.utils.clip_grad_norm_(model.parameters(), 1e-6)  # here\n"
BACKWARD, STEP = "optimizer.zero_grad()\nloss.backward()\n", "optimizer.step()\n"
SCALER = "scaler = torch.amp.GradScaler(device)"
SCALED = "optimizer.zero_grad()\nscaler.scale(loss).backward()\n"
SCALED += "{}scaler.step(optimizer)\nscaler.update()"
DISTANCE = "(start['3.weight'] - model[3].weight).abs().max()"


@cases(
    by_norm={"update": BACKWARD + STEP + BY_NORM},
    by_value={
        "update": BACKWARD + STEP + "nn.utils.clip_grad_value_(model.parameters(), 1e-6)  # here"
    },
    by_hand={
        "update": BACKWARD
        + STEP
        + "for p in model.parameters():\n    p.grad.clamp_(-1e-6, 1e-6)  # here"
    },
    before_backward={"update": "optimizer.zero_grad()\n" + BY_NORM + "loss.backward()\n" + STEP},
)
def test_too_late(parts, tmp_path):
    assert_found(tmp_path, "misplaced-clip", f"{DISTANCE} > 0.01", **parts)


@cases(
    plain={},
    fused={"optimizer": "optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)"},
)
def test_while_scaled(parts, tmp_path):
    update = SCALED.format(BY_NORM.replace("1e-6", "1.0"))
    assert_found(
        tmp_path, "misplaced-clip", f"{DISTANCE} < 1e-4", before=SCALER, update=update, **parts
    )


@cases(
    in_time={"update": BACKWARD + BY_NORM + STEP},
    unscaled={"before": SCALER, "update": SCALED.format("scaler.unscale_(optimizer)\n" + BY_NORM)},
    limit_with_the_scale={
        "before": SCALER,
        "update": SCALED.format(BY_NORM.replace("1e-6", "scaler.get_scale()")),
    },
    only_measured={"update": BACKWARD + STEP + BY_NORM.replace("1e-6", "float('inf')")},
    weights_clamped={
        "update": BACKWARD + STEP + "for p in model.parameters():\n    p.data.clamp_(-1, 1)"
    },
)
def test_quiet(parts, tmp_path):
    assert_quiet(tmp_path, **parts)


def test_gradients_of_sharded_weights_are_clipped_in_time(tmp_path):
    shard = "import torch.distributed.fsdp\ntorch.distributed.fsdp.fully_shard(model)\n"
    parts = {"before": shard + PARTS["optimizer"], "update": BACKWARD + BY_NORM + STEP}
    assert_quiet(tmp_path, ranks=2, **RANKS | parts)
