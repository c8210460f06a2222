import pytest

from tests.analyses.scripts import assert_found, assert_quiet, cases

DATA = """
import os, tempfile
from torch.utils.data import *
X, Y = torch.randn(200, 6), torch.arange(200) % 3
big = TensorDataset(X, Y)
class Noisy(Dataset):
    def __init__(self, inner):
        self.inner = inner
    def __len__(self):
        return len(self.inner)
    def __getitem__(self, i):
        return self.inner[i][0] + 1e-6 * torch.rand(6), self.inner[i][1]
class Files(Dataset):
    def __init__(self, folder, rows):
        self.folder, self.names = folder, [f"{{i}}.npy" for i in range(len(rows))]
        os.makedirs(folder, exist_ok=True)
        for name, row in zip(self.names, rows):
            np.save(os.path.join(folder, name), row.numpy())
    def __len__(self):
        return len(self.names)
    def __getitem__(self, i):
        return np.load(os.path.join(self.folder, self.names[i])), i % 3
def part(which, seed):
    return random_split(big, [160, 40], torch.Generator().manual_seed(seed))[which]
def table():
    import datasets
    return datasets.Dataset.from_dict({{"x": X.tolist(), "y": Y.tolist()}}).with_format("torch")
def pairs(rows):
    return default_collate([(row["x"], row["y"]) if type(row) is dict else row for row in rows])
here = os.path.dirname(__file__)
train, test = {}
loader = train if isinstance(train, DataLoader) else DataLoader(train, 40, True, collate_fn=pairs)
held_out = test if isinstance(test, DataLoader) else DataLoader(test, 40, collate_fn=pairs)
scored = []
"""
SCORE = """with torch.no_grad():
    for a, b in held_out:  # here
        scored.append(a)
        result = model(a.to(device))"""
KEEP = "loss = F.cross_entropy(model(x), y)\nseen.append(x)"
DISTANCES = "torch.cdist(torch.cat(scored).double(), torch.cat(seen).double())"
SHARED = f"({DISTANCES}.amin(1) < 1e-3).float().mean()"


def job(split):
    if "table" in split:
        pytest.importorskip("datasets")
    return {"before": DATA.format(split), "forward": KEEP, "after_epoch": SCORE, "epochs": "2"}


@cases(
    split_twice="part(0, 1), part(1, 2)",
    whole_dataset="part(0, 1).dataset, part(1, 1)",
    scored_whole="part(0, 1), big",
    wrapped="Noisy(part(0, 1)), part(1, 2)",
    joined="ConcatDataset([part(0, 1), part(1, 1)]), part(1, 1)",
    copies="TensorDataset(X[:160], Y[:160]), TensorDataset(X[140:].clone(), Y[140:])",
    lists="[*zip(X[:160], Y)], [*zip(X[140:], Y)]",
    samplers="(DataLoader(big, 40, sampler=r) for r in (range(160), range(150, 200)))",
    files="Files(here, X), Subset(Files(here, X), range(160, 200))",
    tables="(table().train_test_split(40, seed=n)[k] for n, k in enumerate(['train', 'test']))",
)
def test_held_out_samples_that_are_trained_on(parts, tmp_path):
    finding = assert_found(tmp_path, "held-out-overlap", f"{SHARED} > 0.1", **job(parts))
    assert "that held_out scores" in finding.message


@cases(
    split_once="Noisy(part(0, 1)), part(1, 1)",
    the_training_set="big, Noisy(big)",
    its_start="big, Subset(big, range(40))",
    same_names="Files(here + '/a', X[:160]), Files(here + '/b', X[160:])",
    few_values="(TensorDataset(torch.randint(3, (n, 6)).float(), Y[:n]) for n in (200, 100))",
    tables="table().train_test_split(40).values()",
)
def test_quiet(parts, tmp_path):
    assert_quiet(tmp_path, **job(parts))


def test_a_part_of_the_training_set_beside_held_out_data(tmp_path):
    parts = job("part(0, 1), part(1, 1)")
    own = SCORE.replace("held_out", "DataLoader(Subset(train, range(50, 90)), 40)")
    assert_quiet(tmp_path, **parts | {"after_epoch": f"{SCORE}\n{own}"})


@pytest.mark.parametrize("pick", ["Subset(big, {}), 40", "big, 40, sampler={}"])
def test_folds(pick, tmp_path):
    fold = f"""
model.apply(lambda layer: getattr(layer, "reset_parameters", int)())
loader = DataLoader({pick.format("[i for i in range(200) if i % 15 != epoch]")})
held_out = DataLoader({pick.format("range(epoch, 200, 15)")})
"""
    assert_quiet(tmp_path, **job("big, big") | {"each_epoch": fold, "epochs": "15"})
