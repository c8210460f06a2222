"""The torch engine: PyTorch on abstract tensors. Importing this package does not import torch."""

from shapespec.run.kernel.session import Session


def install(session: Session) -> None:
    from shapespec.run.torch.installation import install_run

    install_run(session)
