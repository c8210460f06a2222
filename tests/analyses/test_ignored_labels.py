from tests.analyses.scripts import assert_found, assert_quiet, cases

LOSS = "loss = F.cross_entropy(model(x), {}, reduction='sum'{})  # here"


@cases(
    masked={"forward": LOSS.format("y.masked_fill(y >= 0, -100)", "")},
    padding_id={"forward": LOSS.format("y * 0", ", ignore_index=0")},
    in_a_module={
        "forward": "loss = nn.CrossEntropyLoss(reduction='sum')(model(x), y * 0 - 100)  # here"
    },
)
def test_found(parts, tmp_path):
    assert_found(tmp_path, "ignored-labels", "not moved('0.weight')", **parts)


@cases(
    some={"forward": LOSS.format("y", ", ignore_index=0")},
    now_and_then={"forward": LOSS.format("y if number else y * 0 - 100", "")},
    another_task={
        "forward": LOSS.format("y * 0 - 100", "") + "\nloss += F.cross_entropy(model(x), y)"
    },
    below_a_threshold={
        "forward": "sure, guess = model(x).softmax(1).max(1)\n"
        + LOSS.format("guess.masked_fill(sure < 0.99, -100)", "")
    },
)
def test_quiet(parts, tmp_path):
    assert_quiet(tmp_path, **parts)
