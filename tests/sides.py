"""Real runs, each in a process of its own: a failed one may spoil CUDA or gloo for good."""

import os
import pickle
import signal
import tempfile

DIED = "died"


def in_processes(works, at_once=12, seconds=200):
    """What each function returns. The caller must not have used CUDA, or a fork could not."""
    results, running = [DIED] * len(works), {}

    def collect():
        os.waitpid(pid := next(iter(running)), 0)
        index, file = running.pop(pid)
        file.seek(0)
        results[index] = pickle.load(file) if file.peek(1) else DIED
        file.close()

    for index, work in enumerate(works):
        if len(running) >= at_once:
            collect()
        file = tempfile.TemporaryFile()  # noqa: SIM115  # `collect` closes it
        if not (pid := os.fork()):
            try:
                signal.alarm(seconds)
                os.write(file.fileno(), pickle.dumps(work()))
            except BaseException as error:
                print(f"{work}: {error!r:.300}", flush=True)
            finally:
                os._exit(0)
        running[pid] = index, file
    while running:
        collect()
    return results


def error_of(function, *args, **kwargs):
    """The first line of what a call raises, or None."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:160]
    return None
