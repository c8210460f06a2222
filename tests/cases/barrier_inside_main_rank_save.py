"""The wait before a checkpoint sits inside the main process's branch, so the job stops for good
at step 1,000."""

import tempfile

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

KIND = "distributed"
REAL_RUN = "hangs"
WORLD_SIZE = 2
SAVE_EVERY, STEPS = 1000, 2500


def train(all_wait: bool) -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(0)
    loader = DataLoader(
        TensorDataset(torch.randn(8000, 8), torch.randn(8000, 8)), batch_size=16, shuffle=True
    )
    model = nn.Linear(8, 8)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), loader
    )
    step = 0
    with tempfile.TemporaryDirectory() as folder:
        while step < STEPS:
            for x, y in loader:
                accelerator.backward(F.mse_loss(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                if step % SAVE_EVERY == 0 and (all_wait or accelerator.is_main_process):
                    accelerator.wait_for_everyone()  # FAULT
                    if accelerator.is_main_process:
                        torch.save(
                            accelerator.unwrap_model(model).state_dict(), f"{folder}/{step}.pt"
                        )
    accelerator.end_training()


def faulty() -> None:
    train(all_wait=False)


def fixed() -> None:
    train(all_wait=True)
