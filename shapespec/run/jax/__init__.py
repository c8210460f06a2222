"""The JAX engine: JAX traces as usual, and nothing is compiled."""

from shapespec.run.kernel.session import Session


def install(session: Session) -> None:
    from shapespec.run.jax.runtime import Runtime

    Runtime(session).install()
