from tests.analyses.scripts import assert_found, assert_quiet, cases

HEAD = "\nloss = F.cross_entropy(model[1:](hidden), y)"
BOTH = "optimizer = torch.optim.SGD([*model.parameters(), *other.parameters()], 0.1)"
OTHER = "other = copy.deepcopy(model)\n" + BOTH


@cases(
    detached={"forward": "hidden = model[0](x).detach()  # here" + HEAD},
    data={"forward": "hidden = model[0](x).data * 2  # here" + HEAD},
    argmax={"forward": "hidden = F.one_hot(model[0](x).argmax(1), 8).float()  # here" + HEAD},
    reentrant_checkpoint={
        "before": "from torch.utils.checkpoint import checkpoint\n"
        "import warnings\nwarnings.filterwarnings('ignore', 'None of the inputs')",
        "forward": "hidden = checkpoint(model[0], x, use_reentrant=True)  # here" + HEAD,
    },
    term_of_the_loss={
        "forward": "extra = model[0](x).square().mean().detach()  # here\n"
        "loss = model[3](x.new_ones(1, 8)).mean() + 0.1 * extra"
    },
    loss_made_anew={
        "forward": "loss = torch.tensor(model(x).mean().item(), requires_grad=True)",
        "update": "loss.backward()\noptimizer.step()  # here",
    },
)
def test_found(parts, tmp_path):
    found = assert_found(tmp_path, "cut-gradient", "not moved('0.weight')", **parts)
    assert "0.weight" in found.message or "weight" in found.message


@cases(
    frozen_by_no_grad={"forward": "with torch.no_grad():\n    hidden = model[0](x)" + HEAD},
    unused_head={"optimizer": OTHER, "forward": "other(x)\nloss = model(x).mean()"},
    target={"optimizer": OTHER, "forward": "loss = F.mse_loss(model(x), other(x).detach())"},
    both_ways={"forward": "hidden = model[0](x)\nhidden = hidden + hidden.detach()" + HEAD},
    warm_up={
        "forward": "hidden = model[0](x)\nif epoch < 99:\n    hidden = hidden.detach()" + HEAD
    },
    moving_average={
        "optimizer": OTHER,
        "forward": "for a, b in zip(other.parameters(), model.parameters()):\n"
        "    a.data.lerp_(b.data, 0.01)\nhidden = other[0](x).detach() + model[0](x)" + HEAD,
    },
)
def test_quiet(parts, tmp_path):
    assert_quiet(tmp_path, **parts)
