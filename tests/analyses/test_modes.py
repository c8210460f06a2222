from shapespec import dry_run
from tests.analyses.scripts import assert_found, assert_quiet, cases, job_of, marked_finding

NORMED = "model = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 3))"
VALIDATE = "with torch.no_grad():\n    for a, b in held_out:\n"
VALIDATE += "        seen.append(model(a.to(device)))  # here\n"


@cases(
    after_validation={"after_epoch": "model.eval()\n" + VALIDATE},
    from_the_start={"before": "model.eval()"},
    by_a_flag={"each_epoch": "model.train(epoch < 0)"},
)
def test_training_in_evaluation_mode(parts, tmp_path):
    harm = "model[0].num_batches_tracked < 12"
    assert_found(tmp_path, "eval-mode-training", harm, "# forward", model=NORMED, **parts)


@cases(
    without_gradients={"after_epoch": VALIDATE},
    inference_mode={"after_epoch": VALIDATE.replace("no_grad", "inference_mode")},
    with_gradients={"after_epoch": "for a, b in held_out:\n    out = model(a.to(device))  # here"},
)
def test_validation_in_training_mode(parts, tmp_path):
    assert_found(
        tmp_path, "train-mode-eval", "model[0].running_mean.min() > 1", model=NORMED, **parts
    )


@cases(
    both_set={"model": NORMED, "after_epoch": "model.eval()\n" + VALIDATE + "model.train()"},
    no_such_layers={"after_epoch": "model.eval()\n" + VALIDATE},
    frozen_statistics={"model": NORMED, "before": "model[0].eval()"},
    teacher={
        "model": NORMED,
        "before": "teacher = copy.deepcopy(model).eval()",
        "forward": "loss = F.mse_loss(model(x), teacher(x))",
    },
    calibration={"model": NORMED, "after_epoch": "for a, b in held_out:\n    model(a.to(device))"},
    averaged_weights={
        "model": NORMED,
        "after_epoch": "torch.optim.swa_utils.update_bn(held_out, model, device)",
    },
    second_training_loader={
        "model": NORMED,
        "forward": "a = next(iter(held_out))[0].to(device)\n"
        "loss = model(x).mean() + model(a).mean()",
    },
)
def test_quiet(parts, tmp_path):
    assert_quiet(tmp_path, **parts)


FUNCTIONAL = """class Net(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.5, self.training))
model = Net(6, 3)"""


def test_dropout_as_a_function(tmp_path):
    parts = {"model": FUNCTIONAL, "after_epoch": "model.eval()"}
    assert_found(tmp_path, "eval-mode-training", "model(x).equal(model(x))", "# forward", **parts)
    assert_quiet(tmp_path, each_epoch="model.train()", **parts)


NNX = """
import numpy as np, optax
from flax import nnx
rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
@nnx.jit
def step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: (model(x) ** 3).mean())(model))  # here
for epoch in range(2):
    {}
    before = np.array(model.layers[1].mean[...])
    step(model, optimizer, np.random.rand(8, 4))
    model.eval()
"""


def test_an_nnx_model_that_is_left_in_evaluation_mode(tmp_path):
    job = job_of(NNX.format("pass"), tmp_path)
    marked_finding(dry_run(job), "eval-mode-training")
    assert eval("(before == model.layers[1].mean[...]).all()", job())
    assert dry_run(job_of(NNX.format("model.train()"), tmp_path)).findings == []
