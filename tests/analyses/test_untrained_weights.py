from tests.analyses.scripts import assert_found, assert_quiet, cases

SGD = "optimizer = torch.optim.SGD({}, 0.1)  # optimizer"
HEAD = "model[3].parameters()"
TEACHER = "teacher = copy.deepcopy(model)"


@cases(
    head_left_out={"optimizer": SGD.format("model[:3].parameters()")},
    filtered_by_name={
        "optimizer": SGD.format("[p for n, p in model.named_parameters() if n != '3.weight']")
    },
    head_replaced={"before": "model[3] = nn.Linear(8, 3).to(device)"},
    model_copied={"before": "model = copy.deepcopy(model)"},
)
def test_found(parts, tmp_path):
    found = assert_found(
        tmp_path, "untrained-weights", "not moved('3.weight')", "# optimizer", **parts
    )
    assert "3.weight" in found.message or "more" in found.message


LATE = {
    "optimizer": "model[3].requires_grad_(False)\n" + SGD.format("model[:3].parameters()"),
    "epochs": "30",
    "each_epoch": "if epoch == 20:\n    model[3].requires_grad_(True)",
}


def test_unfrozen_in_a_later_epoch(tmp_path):
    harm = "not moved('3.weight')"
    found = assert_found(tmp_path, "untrained-weights", harm, "# optimizer", **LATE)
    assert "became trainable at step" in found.notes[0]


@cases(
    unfrozen_and_added=LATE
    | {"each_epoch": LATE["each_epoch"] + "; optimizer.add_param_group({'params': " + HEAD + "})"},
    unfrozen_and_built_anew=LATE
    | {"each_epoch": LATE["each_epoch"] + "; " + SGD.format("model.parameters()")},
    frozen={"before": "model[3].requires_grad_(False)"},
    linear_probe={"optimizer": SGD.format("model[3].parameters()")},
    teacher_with_gradients={
        "before": TEACHER,
        "forward": "loss = F.mse_loss(model(x), teacher(x))",
    },
    updated_by_hand={
        "optimizer": SGD.format("model[:3].parameters()"),
        "update": "model.zero_grad()\nloss.backward()\noptimizer.step()\n"
        "for p in model[3].parameters():\n    p.data -= 0.1 * p.grad",
    },
    gan={
        "before": "critic = nn.Linear(3, 1).to(device)\n"
        "other = torch.optim.Adam(critic.parameters())",
        "forward": "for _ in range(2):\n    other.zero_grad()\n"
        "    critic(model(x).detach()).mean().backward()\n    other.step()\n"
        "loss = -critic(model(x)).mean()",
    },
    added_later={
        "optimizer": SGD.format("model[2:].parameters()"),
        "epochs": "30",
        "each_epoch": "if epoch == 25:\n    model.zero_grad()\n"
        "    optimizer.add_param_group({'params': model[0].parameters()})",
    },
)
def test_quiet(parts, tmp_path):
    assert_quiet(tmp_path, **parts)
