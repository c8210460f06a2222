"""Each `__getitem__` divides the dataset's own pixel mean by 255 in place. After two samples it
is about zero and no image is centred.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

KIND = "data"
REAL_RUN = "silent"
SIDE, JOINTS = 16, 3


class Poses(Dataset):
    def __init__(self, count: int, in_place: bool) -> None:
        rng = np.random.default_rng(0)
        self.joints = rng.integers(SIDE, size=(count, JOINTS, 2))
        self.images = rng.integers(60, 180, (count, SIDE, SIDE, 3), dtype=np.uint8)
        for joint in range(JOINTS):
            self.images[
                np.arange(count), self.joints[:, joint, 0], self.joints[:, joint, 1], joint
            ] = 255
        self.pixel_mean, self.in_place = np.array([121.0, 119.0, 118.0], np.float32), in_place

    def __len__(self) -> int:
        return len(self.images)

    def centre(self, image: np.ndarray, mean: np.ndarray) -> np.ndarray:
        if self.in_place:
            mean /= 255  # FAULT
        else:
            mean = mean / 255
        return image - mean

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = self.centre(self.images[index].astype(np.float32) / 255, self.pixel_mean)
        heatmaps = np.zeros((JOINTS, SIDE, SIDE), np.float32)
        heatmaps[np.arange(JOINTS), self.joints[index, :, 0], self.joints[index, :, 1]] = 1
        return torch.from_numpy(image).permute(2, 0, 1), torch.from_numpy(heatmaps)


def train(in_place: bool) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = DataLoader(Poses(960, in_place), batch_size=16, shuffle=True)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, JOINTS, 3, padding=1)
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for epoch in range(3):
        for images, heatmaps in loader:
            loss = F.mse_loss(model(images.to(device)), heatmaps.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.5f}")


def faulty() -> None:
    train(in_place=True)


def fixed() -> None:
    train(in_place=False)
