"""The test loader drops its short last batch, so the latest windows of the series are never
scored and the result follows the batch size.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

KIND = "evaluation"
REAL_RUN = "silent"
PAST, AHEAD = 48, 12


class Windows(Dataset):
    def __init__(self, series: torch.Tensor) -> None:
        self.series = series

    def __len__(self) -> int:
        return len(self.series) - PAST - AHEAD + 1

    def __getitem__(self, start: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.series[start : start + PAST].T, self.series[
            start + PAST : start + PAST + AHEAD
        ].T


def train(drop_last: bool) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weeks = torch.arange(1000.0)[:, None]
    series = torch.sin(weeks / 8 + torch.arange(5)) + 0.2 * torch.randn(1000, 5)
    series[-40:] *= 3  # an unusual last season
    series = (series - series[:800].mean(0)) / series[:800].std(0)
    train_loader = DataLoader(Windows(series[:800]), batch_size=32, shuffle=True, drop_last=True)
    test_loader = DataLoader(
        Windows(series[800 - PAST :]), batch_size=32, drop_last=drop_last
    )  # FAULT
    model = nn.Sequential(nn.Linear(PAST, 64), nn.GELU(), nn.Linear(64, AHEAD)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(10):
        for past, future in train_loader:
            optimizer.zero_grad()
            F.mse_loss(model(past.to(device)), future.to(device)).backward()
            optimizer.step()
    model.eval()
    with torch.no_grad():
        misses = torch.cat([model(past.to(device)).cpu() - future for past, future in test_loader])
    print(f"test mse {misses.square().mean().item():.3f} over {len(misses)} windows")


def faulty() -> None:
    train(drop_last=True)


def fixed() -> None:
    train(drop_last=False)
