"""Sparse tensors in a dry run agree with real CPU torch, on both devices."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from tests.run.torch.helpers import assert_agrees, clean, computed, only_finding, source_of

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:.*sparse.*deprecated")
DEVICES = pytest.mark.parametrize("device", ["cpu", "cuda"])
EDGES = [[3, 0, 11, 3, 7, 29, 0], [1, 2, 19, 1, 0, 5, 9]]


def weight(d, *shape):
    return nn.Parameter(torch.ones(shape, device=d))


def graph(d):
    return torch.sparse_coo_tensor(EDGES, [1.0] * 7, (30, 20)).to(d)


def learned(d, values=None):
    values = weight(d, 7) if values is None else values
    return torch.sparse_coo_tensor(torch.tensor(EDGES, device=d), values * 2, (30, 20))


def gradients(function, *weights):
    result = function(*weights)
    (result if result.layout is torch.strided else result.to_dense()).sum().backward()
    return result, [x.grad for x in weights]


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def csr(d, values):
    rows, columns = torch.tensor([0, 2, 2, 3], device=d), torch.tensor([0, 11, 4], device=d)
    return torch.sparse_csr_tensor(rows, columns, values, (3, 12))


UNARY = {
    "itself": lambda a: a,
    "coalesce": lambda a: a.coalesce(),
    "parts": lambda a: (a.coalesce().indices().tolist(), a.coalesce().values(), a._nnz()),
    "facts": lambda a: (a.is_sparse, a.sparse_dim(), a.dense_dim(), a.numel(), len(a), a.ndim),
    "to_dense": lambda a: a.to_dense(),
    "transpose": lambda a: (a.t(), a.T, a.transpose(0, 1).coalesce()),
    "casts": lambda a: (a.double(), a.detach().bool(), a.cpu().to(a.device), a.clone(), a.data),
    "scaled": lambda a: (a * 2, a / 3, -a, a.pow(2), a.coalesce().sqrt(), a.abs()),
    "added": lambda a: (a + a, a - a.coalesce(), a * a, torch.ones(30, 20, device=a.device) + a),
    "sums": lambda a: (torch.sparse.sum(a), torch.sparse.sum(a, 1), a.sum(), a.sum(0)),
    "softmax": lambda a: (torch.sparse.softmax(a, 1), torch.sparse.log_softmax(a, 0)),
    "compressed": lambda a: (a.to_sparse_csr(), a.to_sparse_csc(), a.to_sparse_csr().t()),
    "round_trip": lambda a: (a.to_sparse_csr().to_sparse_coo(), a.to_sparse_csr().to_dense()),
    "joined": lambda a: (torch.cat([a, a]), torch.stack([a, a]), a.unsqueeze(0)),
    "selected": lambda a: (a[3], a.index_select(0, torch.tensor([3, 11], device=a.device))),
    "narrowed": lambda a: a.detach().narrow_copy(0, 10, 15),
    "squared": lambda a: torch.sparse.mm(a, a.t()),
    "like": lambda a: (torch.zeros_like(a), a.detach().clone().zero_(), a.new_zeros(3)),
    "in_place": lambda a: a.detach().clone().mul_(2).add_(a.detach()).div_(2),
    "masked": lambda a: weight(a.device, 30, 20).sparse_mask(a.coalesce()),
    "copied": lambda a: (copy.deepcopy(a.detach()), saved(a.detach()), "nnz=7" in f"{a}"),
    "vector": lambda a: a @ weight(a.device, 20),
    "blocks": lambda a: a.detach().to_sparse_bsr((2, 2)),
}
PRODUCTS = {
    "sparse.mm": torch.sparse.mm,
    "spmm": torch.spmm,
    "mm": torch.mm,
    "matmul": lambda a, x: a @ x,
    "from_the_right": lambda a, x: x.t() @ a.t(),
    "linear": lambda a, x: F.linear(a, x.t()),
    "addmm": lambda a, x: torch.sparse.addmm(x.new_zeros(30, 12), a, x),
    "csr": lambda a, x: a.to_sparse_csr() @ x,
    "csr_sparse.mm": lambda a, x: torch.sparse.mm(a.to_sparse_csr(), x),
    "attention": lambda a, x: torch.sparse.mm(torch.sparse.softmax(a, 1), x),
    "degrees": lambda a, x: torch.sparse.sum(a, 0).to_dense()[:, None] * x,
    "values": lambda a, x: a.coalesce().values().sum() * x,
    "batched": lambda a, x: torch.bmm(torch.stack([a, a]).detach(), torch.stack([x, x])),
}
OTHERS = {
    "size_from_indices": lambda d: torch.sparse_coo_tensor(EDGES, weight(d, 7, 12)),
    "device_argument": lambda d: torch.sparse_coo_tensor(EDGES, torch.ones(7), device=d),
    "empty": lambda d: torch.sparse_coo_tensor(size=(30, 20), device=d) @ weight(d, 20, 3),
    "zeros": lambda d: torch.zeros(30, 20, layout=torch.sparse_coo, device=d) + learned(d),
    "eye": lambda d: (torch.eye(12, device=d).to_sparse(), torch.eye(12, device=d).to_sparse_csr()),
    "known_values": lambda d: (graph(d) @ torch.ones(20, 1, device=d)).flatten().tolist(),
    "csr": lambda d: gradients(lambda v, x: csr(d, v) @ x, weight(d, 3), weight(d, 12, 5)),
    "csr_values": lambda d: gradients(lambda v: csr(d, v).values(), weight(d, 3)),
    "parameter": lambda d: gradients(torch.sparse.mm, nn.Parameter(graph(d)), weight(d, 20, 4))[1][
        0
    ].coalesce(),
    "rows_of_entries": lambda d: torch.repeat_interleave(
        csr(d, weight(d, 3)).crow_indices().diff() * 2, output_size=6
    ).tolist(),
    "gather": lambda d: gradients(
        lambda x: x.gather(0, torch.tensor([4, 1], device=d), sparse_grad=True), weight(d, 12)
    ),
}
FAULTS = {
    "inner_size": ("shape-mismatch", lambda d: torch.sparse.mm(graph(d), weight(d, 30, 12))),
    "inner_size_csr": ("shape-mismatch", lambda d: graph(d).to_sparse_csr() @ weight(d, 21, 12)),
    "sum_size": ("shape-mismatch", lambda d: weight(d, 20, 30) + learned(d)),
    "double": ("dtype-mismatch", lambda d: torch.spmm(graph(d).double(), weight(d, 20, 12))),
    "integers": ("dtype-mismatch", lambda d: graph(d).long() @ weight(d, 20, 12)),
    "count": ("shape-mismatch", lambda d: torch.sparse_coo_tensor(EDGES, weight(d, 6), (30, 20))),
    "rank": ("shape-mismatch", lambda d: torch.sparse_coo_tensor(EDGES, weight(d, 7), (30,))),
    "uncoalesced": ("exception", lambda d: learned(d).indices()),
    "no_kernel": ("exception", lambda d: learned(d).exp()),
    "dropout": ("exception", lambda d: F.dropout(learned(d), 0.5)),
    "sparse_plus_dense": ("exception", lambda d: learned(d) + weight(d, 30, 20)),
}


@DEVICES
@pytest.mark.parametrize("make", [graph, learned])
@pytest.mark.parametrize("name", UNARY)
def test_operators(name, make, device):
    assert assert_agrees(lambda d: UNARY[name](make(d)), device) is None


@DEVICES
@pytest.mark.parametrize("name", PRODUCTS)
def test_gradients_reach_the_dense_side_and_learned_values(name, device):
    def case(d):
        product = PRODUCTS[name]
        fixed = gradients(lambda x: product(graph(d), x), weight(d, 20, 12))
        return fixed, gradients(
            lambda v, x: product(learned(d, v), x), weight(d, 7), weight(d, 20, 12)
        )

    assert assert_agrees(case, device) is None


@DEVICES
@pytest.mark.parametrize("name", OTHERS)
def test_constructors(name, device):
    assert assert_agrees(OTHERS[name], device) is None


@DEVICES
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_on_its_line(name, device):
    code, case = FAULTS[name]
    assert assert_agrees(case, device).code == code


def embedding(d, **options):
    table = nn.Embedding(50, 12, sparse=True, **options).to(d)
    return table, lambda ids: table(ids)


def bag(d, **options):
    table = nn.EmbeddingBag(50, 12, sparse=True, **options).to(d)
    return table, lambda ids: table(ids.flatten(), torch.tensor([0, 2], device=d))


def train(d, make, optimizer, between=lambda parameters: None, **options):
    table, forward = make(d, **options)
    stepper = optimizer(table.parameters())
    for step in range(3):
        stepper.zero_grad(set_to_none=step != 1)
        for ids in ([[4, 0, 4], [9, 1, step]], [[7, 7, 0], [0, 49, 2]]):
            forward(torch.tensor(ids, device=d)).sum().backward()
        between(list(table.parameters()))
        stepper.step()
    state = stepper.state[table.weight].values()
    return table.weight.grad, [x for x in state if torch.is_tensor(x) and x.dim()]


OPTIMIZERS = {
    "SparseAdam": (True, optim.SparseAdam),
    "SGD": (True, optim.SGD),
    "momentum": (True, lambda p: optim.SGD(p, momentum=0.9, nesterov=True)),
    "foreach": (True, lambda p: optim.SGD(p, momentum=0.9, foreach=True)),
    "Adagrad": (True, optim.Adagrad),
    "Adam": (False, optim.Adam),
    "AdamW": (False, optim.AdamW),
    "RMSprop": (False, optim.RMSprop),
    "SGD_decay": (False, lambda p: optim.SGD(p, weight_decay=0.1)),
    "SGD_fused": (False, lambda p: optim.SGD(p, fused=True)),
    "Adagrad_decay": (False, lambda p: optim.Adagrad(p, weight_decay=0.1)),
}


@DEVICES
@pytest.mark.parametrize("make", [embedding, bag])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_take_or_refuse_sparse_gradients(name, make, device):
    works, optimizer = OPTIMIZERS[name]
    assert (assert_agrees(lambda d: train(d, make, optimizer), device) is None) == works


@DEVICES
@pytest.mark.parametrize("make", [embedding, bag])
def test_the_padding_row_gets_no_gradient(make, device):
    assert assert_agrees(lambda d: train(d, make, optim.SparseAdam, padding_idx=0), device) is None


@DEVICES
@pytest.mark.parametrize(
    "between",
    [
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 1.0),
        lambda parameters: nn.utils.clip_grad_value_(parameters, 1.0),
        lambda parameters: parameters[0].grad.norm(),
        lambda parameters: parameters[0].grad.data.mul_(0.5),
        lambda parameters: parameters[0].grad.coalesce().values().norm(),
        lambda parameters: setattr(parameters[0], "grad", parameters[0].grad.coalesce()),
        lambda parameters: setattr(parameters[0], "grad", parameters[0].grad.to_dense()),
    ],
)
def test_clipping_and_editing_a_sparse_gradient(between, device):
    assert_agrees(lambda d: train(d, embedding, optim.SparseAdam, between), device)


@DEVICES
def test_a_tied_table_has_a_dense_gradient(device):
    def case(d):
        table = nn.Embedding(50, 12, sparse=True).to(d)
        (table(torch.tensor([1, 2], device=d)) @ table.weight.T).sum().backward()
        optim.SparseAdam(table.parameters()).step()

    assert "does not support dense gradients" in assert_agrees(case, device).message


def test_a_gradient_scaler_unscales_sparse_gradients():
    def job():
        table, head = nn.Embedding(50, 12, sparse=True).cuda(), nn.Linear(12, 1).cuda()
        optimizer = optim.SGD([*table.parameters(), *head.parameters()])
        scaler = torch.amp.GradScaler()
        with torch.autocast("cuda"):
            loss = head(table(torch.tensor([1, 2], device="cuda"))).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    assert clean(job).steps == 1


@pytest.mark.parametrize(
    "job",
    [
        lambda: torch.sparse.mm(graph("cpu"), weight("cuda", 20, 4)),
        lambda: graph("cuda") @ weight("cpu", 20, 4),
        lambda: graph("cuda") + graph("cpu"),
        lambda: torch.sparse_coo_tensor(torch.tensor(EDGES), computed(7), (30, 20)),
    ],
)
def test_mixed_devices(job):
    finding = only_finding(job)
    assert finding.code == "device-mismatch" and "lambda" in source_of(finding)


@DEVICES
def test_an_edge_outside_the_graph(device):
    finding = only_finding(lambda: torch.sparse_coo_tensor(EDGES, [1] * 7, (29, 20), device=device))
    assert finding.code == "index-range"


def test_a_gpu_has_no_coo_product_in_half_precision():
    def job(device):
        with torch.autocast(device, torch.bfloat16):
            return torch.sparse.mm(graph(device), weight(device, 20, 3))

    assert assert_agrees(job, "cpu") is None
    finding = only_finding(lambda: job("cuda"))
    assert finding.code == "dtype-mismatch" and "sparse.mm" in source_of(finding)


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.learned = nn.Parameter(graph("cpu").coalesce())
        self.register_buffer("fixed", graph("cpu"))

    def fit(self, d):
        self.to(d)
        x = weight(d, 20, 4)
        (torch.sparse.mm(self.learned, x) + self.fixed @ x).sum().backward()
        optim.SGD(self.parameters()).step()
        self.load_state_dict(saved(self.state_dict()))
        return self.fixed, self.learned.grad.to_dense()


@DEVICES
def test_sparse_parameters_and_buffers(device):
    assert assert_agrees(lambda d: Convolution().fit(d), device) is None


def test_a_module_from_before_the_run_is_left_as_it_was():
    module = Convolution()
    before = module.learned.to_dense()
    clean(lambda: module.fit("cuda"))
    assert type(module.learned) is nn.Parameter and module.learned.grad is None
    assert torch.equal(module.learned.to_dense(), before) and module.fixed.is_cpu


@DEVICES
def test_a_gradient_is_moved_and_replaced_through_its_data(device):
    def case(d):
        table = nn.Embedding(50, 4, sparse=True)
        table(torch.tensor([1, 1, 2])).sum().backward()
        gradient = table.to(d).weight.grad
        gradient.data = gradient.data.coalesce()
        return table.weight.grad.values()

    assert assert_agrees(case, device) is None


@DEVICES
def test_a_graph_whose_edges_the_model_picks(device):
    def job():
        scores, neighbours = computed(20, 20, device=device).topk(3)
        edges = torch.arange(20, device=device).repeat_interleave(3), neighbours.flatten()
        adjacency = torch.sparse_coo_tensor(torch.stack(edges), scores.flatten(), (20, 20))
        rows, columns = adjacency.coalesce().indices().tolist()
        assert rows == edges[0].tolist() and columns == neighbours.sort()[0].flatten().tolist()
        torch.sparse.mm(adjacency, weight(device, 20, 4)).sum().backward()

    assert "drawn" in str(clean(job))


def test_a_thresholded_matrix_has_as_many_entries_as_its_mask():
    def job():
        scores = computed(20, 20)
        kept = (scores * (scores > 0.5)).to_sparse()
        assert len(kept.values()) == int((scores > 0.5).sum())
        (kept @ weight("cuda", 20, 4)).sum().backward()

    clean(job)


@pytest.mark.parametrize("cls", [nn.Embedding, nn.EmbeddingBag])
def test_a_table_whose_rows_the_model_picks(cls):
    def job():
        table, codes = cls(50, 4, sparse=True).cuda(), computed(9, 50).argmax(1)
        table(codes.view(3, 3)).sum().backward()
        assert table.weight.grad.coalesce().indices()[0].tolist() == sorted(set(codes.tolist()))
        optim.SparseAdam(table.parameters()).step()

    assert clean(job).steps == 1


def test_picked_edges_that_can_leave_the_graph():
    def job():
        edges = computed(2, 40, 21).argmax(-1)
        torch.sparse_coo_tensor(edges, computed(40), (20, 20))

    finding = only_finding(job)
    assert finding.code == "index-range" and "sparse_coo_tensor" in source_of(finding)


def test_an_error_names_the_true_sizes():
    finding = only_finding(lambda: torch.sparse.mm(graph("cuda"), weight("cuda", 123_456, 4096)))
    assert "20" in finding.message and "123456" in finding.message


def test_memory_is_that_of_indices_and_values():
    def job():
        table = nn.Embedding(10_000_000, 128, sparse=True, device="cuda")
        table(torch.arange(4096, device="cuda")).square().sum().backward()
        optim.SGD(table.parameters()).step()
        sizes.append(torch.cuda.memory_allocated() - table.weight.nbytes)
        edges = torch.arange(2048).expand(2, -1)
        adjacency = torch.sparse_coo_tensor(edges, torch.ones(2048), (10**7, 10**7)).cuda()
        sizes.append(torch.cuda.memory_allocated() - table.weight.nbytes - sizes[0])
        assert (adjacency @ table.weight).shape == table.weight.shape

    sizes = []
    clean(job)
    assert sizes == [4096 * (8 + 128 * 4), 2048 * (2 * 8 + 4)]
