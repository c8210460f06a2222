"""Small programs for `torch.compile`. Each is given that function and a device.

A faulty one raises in a real run, and the line that the finding must name ends in `# here`.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

HEALTHY, FAULTY = [], []


def healthy(program):
    HEALTHY.append(program)
    return program


def faulty(program):
    FAULTY.append(program)
    return program


def data(device, rows=4, columns=3):
    return torch.randn(rows, columns, device=device)


def weight(device):
    return nn.Parameter(data(device, 3))


def train(loss_of, weights, batches):
    optimizer = torch.optim.SGD(weights, lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(batch).sum().backward()
        optimizer.step()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(3, 3), 1

    def forward(self, x):
        if self.training and x.shape[-1] % 3 == 0:
            x = x * self.scale
        return self.layer(x).tanh()


@healthy
def a_module_that_trains(compile, device):
    model = compile(Net().to(device), fullgraph=True)
    train(model, model.parameters(), [data(device)] * 3)


@healthy
def training_and_evaluation(compile, device):
    model = compile(Net().to(device))
    train(model, model.parameters(), [data(device)] * 2)
    with torch.no_grad():
        model.eval()(data(device))


@healthy
def a_short_last_batch(compile, device):
    double = compile(lambda x: x * 2)
    for rows in 4, 4, 3, 5, 6:
        double(data(device, rows))


@healthy
def a_last_batch_of_one(compile, device):
    double = compile(lambda x: x * 2, dynamic=True)
    for rows in 4, 5, 1:
        double(data(device, rows))


@healthy
def blocks_that_share_their_code(compile, device):
    model = nn.Sequential(*(compile(Net()) for _ in range(3))).to(device)
    with torch.no_grad():
        model(data(device))


@healthy
def a_number_that_is_read(compile, device):
    w, losses = weight(device), []

    @compile
    def loss_of(x):
        loss = (x @ w).sum()
        losses.append(loss.item())
        return loss * 2

    train(loss_of, [w], [data(device)])
    assert len(losses) == 1


@healthy
def a_print_in_a_helper(compile, device):
    def helper(x):
        x = x + 1
        print("here")
        return x * 3

    compile(lambda x: helper(x.sin()).cos())(data(device))


@healthy
def a_branch_on_a_tensor(compile, device):
    @compile
    def shifted(x):
        if x.abs().sum() >= 0:
            return x + torch.ones(3, device=x.device)
        return x

    assert shifted(data(device)).device.type == device


@healthy
def a_break_in_a_loop(compile, device):
    def layer(x):
        return x.sin()

    @compile
    def stack(x):
        for number in range(3):
            x = layer(x)
            print(number)
        return x

    stack(data(device))


@healthy
def a_disabled_function(compile, device):
    outside = torch.compiler.disable(lambda x: x + 1)
    compile(lambda x: outside(x * 2) * 3)(data(device))


@healthy
def a_shape_that_changes_after_a_break(compile, device):
    @compile
    def cut(x, lengths):
        x = x + 1
        torch._dynamo.graph_break()
        return x[: lengths[0]] * 2

    for length in 2, 3, 2:
        assert len(cut(data(device), [length])) == length


@healthy
def a_counter_in_a_module(compile, device):
    net = Net().to(device).requires_grad_(False)
    model = compile(net)
    with torch._dynamo.config.patch(recompile_limit=2):
        for net.scale in range(2, 6):
            model(data(device))


@healthy
def a_float_that_changes(compile, device):
    scaled = compile(lambda x, rate: x * rate)
    for rate in 0.1, 0.2, 0.3, 0.4:
        scaled(data(device), rate)


@healthy
def other_dtypes_and_strides(compile, device):
    double = compile(lambda x: x * 2)
    for x in data(device, 3), data(device, 3).T, data(device, 3).double():
        double(x)


@healthy
def a_hidden_state_that_starts_as_zeros(compile, device):
    w, state = weight(device), torch.zeros(4, 3, device=device)
    cell = compile(lambda state: (state @ w).tanh())
    with torch.no_grad():
        for _ in range(3):
            state = cell(state)


@healthy
def a_whole_step(compile, device):
    w = weight(device)

    @compile
    def step(x):
        loss = (x @ w).sum()
        loss.backward()
        return loss.detach() * 2

    step(data(device))
    assert w.grad is not None


@healthy
def checkpointed_attention(compile, device):
    w = weight(device)

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    model = compile(lambda x: checkpoint(attend, (x @ w)[None, None], use_reentrant=False))
    train(model, [w], [data(device)])


@healthy
def a_graph_that_is_kept_from_the_start(compile, device):
    w = weight(device)
    loss = compile(lambda x: ((x @ w).tanh() @ w).sum())(data(device))
    loss.backward(retain_graph=True)
    loss.backward()


@healthy
def a_compiled_function_inside_another(compile, device):
    inner = compile(lambda x, *more, by=2, **rest: x * by + len(more), fullgraph=True)
    compile(lambda x: inner(x, 1, by=3, unused=4) + 1)(data(device))
    inner(data(device), 1, 2, by=3, unused=4)


@healthy
def a_reset_between_two_models(compile, device):
    for rows in 4, 5:
        torch.compiler.reset()
        compile(lambda x: x.to(device) * torch.cuda.is_available())(data("cpu", rows))


@faulty
def a_whole_graph_with_a_branch(compile, device):
    @compile(fullgraph=True)
    def clipped(x):
        if x.norm() > 1:  # here
            return x / x.norm()
        return x

    clipped(data(device))


@faulty
def a_whole_graph_with_a_print(compile, device):
    def helper(x):
        print(x.shape)  # here
        return x

    compile(lambda x: helper(x + 1), fullgraph=True)(data(device))


@faulty
def a_whole_graph_that_breaks_only_in_evaluation(compile, device):
    class Logging(Net):
        def forward(self, x):
            if not self.training:
                print("evaluating")  # here
            return super().forward(x)

    model = compile(Logging().to(device).requires_grad_(False), fullgraph=True)
    model(data(device))
    model.eval()(data(device))


@faulty
def a_whole_graph_with_a_disabled_function(compile, device):
    outside = torch.compiler.disable(lambda x: x + 1)
    compile(lambda x: outside(x * 2), fullgraph=True)(data(device))  # here


@faulty
def a_whole_graph_with_a_loop_on_a_tensor(compile, device):
    @compile(fullgraph=True)
    def halved(x):
        while x.abs().max() > 1:  # here
            x = x / 2
        return x

    halved(data(device))


@faulty
def a_whole_graph_with_a_branch_on_a_count(compile, device):
    @compile(fullgraph=True)
    def mean_of_positive(x):
        return x.sum() if len(x[x > 0]) > 2 else x.mean()  # here

    mean_of_positive(data(device))


@faulty
def a_whole_graph_with_a_backward_pass(compile, device):
    w = weight(device)
    compile(lambda x: (x @ w).sum().backward(), fullgraph=True)(data(device))  # here


@faulty
def a_whole_graph_with_a_recurrent_layer(compile, device):
    layer = nn.LSTM(3, 3).to(device)
    compile(lambda x: layer(x)[0], fullgraph=True)(data(device))  # here


@faulty
def a_whole_graph_with_a_generator_of_numpy(compile, device):
    generator = np.random.default_rng(0)
    compile(lambda x: x * generator.random(), fullgraph=True)(data(device))  # here


@faulty
def a_whole_graph_that_makes_a_weight(compile, device):
    compile(lambda x: nn.Parameter(x * 2) + 1, fullgraph=True)(data(device))  # here


@faulty
def too_many_shapes(compile, device):
    double = compile(lambda x: x * 2, fullgraph=True, dynamic=False)
    for rows in range(2, 12):
        double(data(device, rows))  # here


@faulty
def too_many_names(compile, device):
    scaled = compile(lambda x, name: x * len(name), fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=2):
        for name in "a", "bb", "ccc":
            scaled(data(device), name)  # here


@faulty
def a_limit_that_is_told_to_fail(compile, device):
    double = compile(lambda x: x * 2, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        for rows in 2, 3:
            double(data(device, rows))  # here


@faulty
def a_recompile_that_is_forbidden(compile, device):
    double = compile(lambda x: x * 2)
    double(data(device))
    with torch._dynamo.config.patch(error_on_recompile=True):
        double(data(device, 5))  # here


@faulty
def a_dynamic_size_that_the_code_fixes(compile, device):
    x = data(device)
    torch._dynamo.mark_dynamic(x, 0)
    compile(lambda x: x + torch.ones(4, 3, device=device))(x)  # here


@faulty
def branches_with_other_dtypes(compile, device):
    @compile(fullgraph=True)
    def either(x):
        return torch.cond(x.sum() > 0, lambda: (x + 1, x + 2), lambda: (x - 1,))  # here

    either(data(device))


@faulty
def a_graph_that_is_kept_later(compile, device):
    w = weight(device)
    loss_of = compile(lambda x: ((x @ w).tanh() @ w).sum())
    loss_of(data(device)).backward()
    loss_of(data(device)).backward(retain_graph=True)  # here


@faulty
def a_gradient_penalty(compile, device):
    w, x = weight(device), data(device).requires_grad_()
    critic = compile(lambda x: (x @ w).tanh().sum())
    (slope,) = torch.autograd.grad(critic(x), x, create_graph=True)
    slope.pow(2).sum().backward()  # here


@faulty
def a_backward_pass_for_each_head(compile, device):
    first, second = weight(device), weight(device)
    losses = compile(lambda x: ((x @ first).tanh().sum(), (x @ second).tanh().sum()))(data(device))
    losses[0].backward()
    losses[1].backward()  # here


@faulty
def a_shape_error_after_a_break(compile, device):
    @compile
    def product(x):
        x = x + 1
        print("between")
        return x @ x  # here

    product(data(device))
