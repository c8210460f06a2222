"""DDP's reducer and the buffers of rooted collectives, beside a real gloo group of one rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from shapespec import dry_run
from tests.sides import error_of, in_processes

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.a, self.b, self.c, self.route = (
            nn.Linear(4, 4),
            nn.Linear(4, 4),
            nn.Linear(4, 4),
            route,
        )

    def forward(self, x):
        return self.route(self, x)


ROUTES = {
    "apart": lambda m, x: (m.a(x), m.b(m.c(x))),
    "shared": lambda m, x: (m.a(y := m.c(x)), m.b(y)),
    "one left out": lambda m, x: (m.a(x), m.b(x)),
    "reentrant": lambda m, x: (m.a(x), checkpoint(m.b, m.c(x), use_reentrant=True)),
    "checkpoint": lambda m, x: (m.a(x), checkpoint(m.b, m.c(x), use_reentrant=False)),
}
LOSSES = {
    "both": lambda model, y: (y[0] + y[1]).sum().backward(),
    "in turn": lambda model, y: [each.sum().backward(retain_graph=True) for each in y],
    "twice": lambda model, y: [(y[0] + y[1]).sum().backward(retain_graph=True) for _ in y],
    "second": lambda model, y: y[1].sum().backward(),
    "with a weight": lambda model, y: (y[0] + y[1] + model.module.c.bias).sum().backward(),
}


def agrees(body, tmp_path):
    def job():
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
        body()

    (error,) = in_processes([lambda: error_of(job)])
    report = dry_run(job)
    assert report.status == ("failed" if error else "ok"), f"{report}\nreal: {error}"


@pytest.mark.parametrize("finds_unused", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("route", ROUTES)
def test_ddp_fails_where_it_really_does(route, loss, finds_unused, tmp_path, request):
    if (route, loss, finds_unused) == ("reentrant", "in turn", True):
        reason = "real DDP then runs the backward pass of every output, and we only the loss's"
        request.applymarker(pytest.mark.xfail(strict=True, reason=reason))

    def train():
        model = DDP(Net(ROUTES[route]), find_unused_parameters=finds_unused)
        for _ in range(3):
            LOSSES[loss](model, model(torch.ones(2, 4)))

    agrees(train, tmp_path)


@pytest.mark.parametrize("shapes", [[(4,)], [(5,)], [(2, 2)], [(4,), (4,)]], ids=str)
@pytest.mark.parametrize(
    "call", [dist.gather, dist.scatter, lambda own, listed: dist.all_gather(listed, own)]
)
def test_a_list_of_buffers_is_checked(call, shapes, tmp_path):
    agrees(lambda: call(torch.zeros(4), list(map(torch.zeros, shapes))), tmp_path)
