from tests.analyses.scripts import assert_found, assert_quiet, cases

IMAGES = """
def pixels(count, low=0, high=256):
    return torch.randint(low, high, (count, 3, 8, 8)) / 255
def blurred(images):
    return images + 0.01 * torch.rand_like(images)
def table(count):
    return 3 * torch.randn(count, 192) + 5
pair = (TensorDataset(each, torch.arange(len(each)) % 3) for each in ({}))
loader, held_out = (DataLoader(each, 16) for each in pair)
"""
SCORE = "with torch.no_grad():\n    for a, b in held_out:  # here\n        a = a.to(device)\n"


def job(data, trained="x", scored="a"):
    return {
        "model": "model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))",
        "before": IMAGES.format(data),
        "forward": f"loss = F.cross_entropy(model(x := {trained}), y)",
        "after_epoch": f"{SCORE}        seen.append(model(a := {scored}))",
    }


@cases(
    not_normalised=job("(pixels(64) - 0.45) / 0.22, pixels(48)"),
    other_constants=job("(pixels(64) - 0.45) / 0.22, (pixels(48) - 0.5) / 0.5"),
    not_centred=job("pixels(64) - 0.5, pixels(48)"),
    augmented=job("(blurred(pixels(64)) - 0.45) / 0.22, pixels(48)"),
    bytes=job("pixels(64), 255 * pixels(48)"),
    in_the_loop=job("255 * pixels(64), 255 * pixels(48)", "x / 255"),
    not_standardised=job("(table(64) - 5) / 3, table(48)"),
)
def test_another_scale(parts, tmp_path):
    harm = "abs(a.mean() - x.mean()) + abs(a.std() - x.std()) > 0.4"
    assert_found(tmp_path, "loader-mismatch", harm, **parts)


@cases(
    alike=job("pixels(64), pixels(48)"),
    darker_pictures=job("pixels(64) - 0.5, pixels(48, 0, 60) - 0.5"),
    augmented=job("blurred(pixels(64)), pixels(48)"),
    normalised_in_the_loop=job("pixels(64), (pixels(48) - 0.5) / 0.25", "(x - 0.5) / 0.25"),
    noise_in_the_loop=job("pixels(64), pixels(48)", "x + torch.randn_like(x)"),
    a_trend=job("torch.randn(64, 192), torch.randn(48, 192) + 4"),
)
def test_quiet(parts, tmp_path):
    assert_quiet(tmp_path, **parts)
