from tests.analyses.scripts import PARTS, assert_found, assert_quiet, cases

SCHEDULER = "scheduler = torch.optim.lr_scheduler.{}  # here"
DECAY = SCHEDULER.format("StepLR(optimizer, 1, 0.9)")
STEPPED = PARTS["update"] + "\nscheduler.step()"


@cases(
    forgotten={"before": DECAY},
    behind_a_flag={
        "before": DECAY + "\ndecays = False",
        "after_epoch": "if decays:\n    scheduler.step()",
    },
    dropped={"before": DECAY.removeprefix("scheduler = ")},
    on_plateau={"before": SCHEDULER.format("ReduceLROnPlateau(optimizer)")},
)
def test_never_stepped(parts, tmp_path):
    assert_found(tmp_path, "idle-scheduler", "optimizer.param_groups[0]['lr'] == 0.1", **parts)


@cases(
    each_step={"before": DECAY, "update": STEPPED},
    after_a_long_epoch={
        "before": DECAY + "\nloader = list(DataLoader(data, 4)) * 99",
        "after_epoch": "scheduler.step()",
    },
    in_a_function={
        "before": DECAY + "\ndef decay():\n    scheduler.step()",
        "after_epoch": "if epoch > 9:\n    decay()",
    },
    warm_up={
        "before": SCHEDULER.format("LambdaLR(optimizer, lambda n: n / 100)"),
        "update": STEPPED,
    },
    one_group_still={
        "optimizer": "optimizer = torch.optim.SGD([{'params': model[0].parameters(), 'lr': 0},"
        " {'params': model[1:].parameters()}], 0.1)"
    },
)
def test_quiet(parts, tmp_path):
    assert_quiet(tmp_path, **parts)
