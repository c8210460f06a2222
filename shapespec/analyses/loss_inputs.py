"""A loss that gets another kind of scores than it is defined on."""

from __future__ import annotations

from shapespec.run.kernel.learning import Form, Loss, Scores
from shapespec.run.kernel.session import Session


def listen(session: Session) -> None:
    said: set[tuple[str, Scores | None]] = set()

    def computed(loss: Loss) -> None:
        if loss.scores is None or (loss.name, loss.scores) in said:
            return
        if verdict := _verdict(loss, loss.scores):
            said.add((loss.name, loss.scores))
            session.add("warning", "loss-input", verdict[0], help=verdict[1])

    session.events.on(Loss, computed)


def _verdict(loss: Loss, scores: Scores) -> tuple[str, str] | None:
    gets = (
        f"{loss.name} wants {loss.wants.value} and gets {scores.form.value} from {scores.made_by}"
    )
    if _is_over_other_axis(loss, scores):
        return (
            f"{scores.made_by} runs over axis {scores.axis} of {list(loss.shape)} and {loss.name} "
            f"has its classes on axis {loss.class_axis}, so samples compete in place of classes",
            "normalise over the axis of the classes",
        )
    if loss.wants is Form.RAW and scores.form is Form.PROBABILITIES:
        harm = "so it can't fall to 0 and its gradients are flattened"
        return f"{gets}, {harm}", f"pass the scores from before the {scores.made_by}"
    # Without a reduction, such a loss is also a way to pick each label's entry.
    is_loss = loss.reduces or loss.class_axis is None
    if loss.wants is Form.LOG_PROBABILITIES and scores.form is not loss.wants and is_loss:
        harm = "falls without bound" if scores.form is Form.RAW else "is not the intended loss"
        return f"{gets}, so it {harm}", "pass the result of log_softmax"
    return None


def _is_over_other_axis(loss: Loss, scores: Scores) -> bool:
    """A contrastive loss normalises its square matrix both ways."""
    if scores.axis is None or loss.class_axis is None or scores.axis == loss.class_axis:
        return False
    return len(loss.shape) != 2 or loss.shape[0] != loss.shape[1]
