"""Threads of our own, which `threading` and so the job never see."""

from __future__ import annotations

from _thread import start_new_thread
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start(work: Callable[[], T]) -> Future[T]:
    done: Future[T] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    start_new_thread(run, ())
    return done


def call_in_new_thread(work: Callable[[], T]) -> T:
    return start(work).result()
