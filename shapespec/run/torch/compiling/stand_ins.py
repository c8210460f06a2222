"""The only functions of ours that Dynamo may trace."""

from __future__ import annotations


def ignore(*_: object, **__: object) -> None:
    """In place of a hook through which we only observe the job."""
