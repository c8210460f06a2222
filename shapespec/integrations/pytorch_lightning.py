"""Lightning under its other name."""

from shapespec.integrations import lightning
from shapespec.run.session import Session


def install(session: Session) -> None:
    lightning.install(session, "pytorch_lightning")


planned_steps = lightning.planned_steps
