"""Emitting the events of `run/kernel/learning.py` from a torch job."""

from shapespec.run.kernel.learning import Clip, Draw, ModelCall, Update
from shapespec.run.kernel.session import Session
from shapespec.run.torch.learning.draws import install_draws
from shapespec.run.torch.learning.loads import Loads
from shapespec.run.torch.learning.training_state import TrainingState
from shapespec.run.torch.learning.updates import Updates


def install_learning(session: Session) -> None:
    if any(map(session.events.wants, (Update, Clip, Draw, ModelCall))):
        install_draws(session)
        session.extension(Updates).install()
        session.extension(Loads).install()
        session.extension(TrainingState).install()
