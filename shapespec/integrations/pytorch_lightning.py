"""Lightning under its other name."""

from shapespec.integrations import lightning
from shapespec.run.kernel.session import Session


def install(session: Session) -> None:
    lightning.install(session, "pytorch_lightning")


is_training_loop = lightning.is_training_loop
