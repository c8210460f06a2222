from tests.analyses.scripts import PARTS, assert_found, assert_quiet, cases

SAMPLER = (
    "sampler = torch.utils.data.DistributedSampler(data, 1, 0{})\n"
    "loader = DataLoader(data, 16, sampler=sampler)"
)
FRESH = "loader = DataLoader(data, 16, True, generator=torch.Generator().manual_seed({}))"


@cases(
    epoch_never_set={"before": SAMPLER.format("")},
    epoch_constant={"before": SAMPLER.format(""), "each_epoch": "sampler.set_epoch(1)"},
    seeded_each_epoch={"each_epoch": "torch.manual_seed(1)"},
    rebuilt={"each_epoch": FRESH.format(7)},
)
def test_found(parts, tmp_path):
    forward = PARTS["forward"] + "\nseen.append(y)"
    assert_found(
        tmp_path, "same-order", "seen[0].equal(seen[4])", "# loop", forward=forward, **parts
    )


@cases(
    epoch_set={"before": SAMPLER.format(""), "each_epoch": "sampler.set_epoch(epoch)"},
    not_shuffled={"before": SAMPLER.format(", shuffle=False")},
    seeded_by_epoch={"each_epoch": FRESH.format("epoch")},
    one_experiment_each={"each_epoch": "torch.manual_seed(1)\n" + PARTS["optimizer"]},
    only_evaluation={
        "after_epoch": FRESH.format(7).replace("loader =", "for _ in") + ":\n    pass"
    },
)
def test_quiet(parts, tmp_path):
    assert_quiet(tmp_path, **parts)
