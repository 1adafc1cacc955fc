"""Python command lines that run in a fork of this process, and so need not import again what it has imported."""

import atexit
import gc
import logging
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path


class Fork(subprocess.Popen):
    """Like `Popen`, for `python [-u] -m MODULE ...`, `python -c CODE` or `python SCRIPT ...`.

    The new process calls `prepare` first.
    """

    def __init__(self, args, env=None, pass_fds=(), prepare=lambda: None, **options):
        environment = dict(os.environ if env is None else env)

        def become():
            try:
                _start_afresh(environment, pass_fds)
                prepare()
                code = _exit_code(map(str, args[1:]))
                sys.stdout.flush()
                os._exit(code)
            finally:
                os._exit(1)

        sys.stdout.flush()
        # `preexec_fn` runs once the child has its pipes, folder and session. This one never lets it reach `exec`.
        super().__init__([sys.executable], preexec_fn=become, restore_signals=False, **options)


def _start_afresh(environment, kept_descriptors):
    # The numbers stay taken, since inherited objects may yet close them.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(path.name) for path in Path("/dev/fd").iterdir()} - {0, 1, 2, nothing, *kept_descriptors}:
        os.dup2(nothing, descriptor, inheritable=False)
    os.environ.clear()
    os.environ.update(environment)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)
    sys.stderr = sys.__stderr__
    sys.unraisablehook = sys.__unraisablehook__
    threading.excepthook = threading.__excepthook__
    logging.root.handlers.clear()
    atexit._clear()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    gc.freeze()  # or each collection would walk all of torch's objects, and copy their pages
    gc.enable()


def _exit_code(arguments):
    try:
        run_python(*arguments)
    except SystemExit as request:
        if isinstance(request.code, int | None):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def run_python(first, *rest):
    """Does in this process what `python` does with those arguments."""
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = list(rest)
        sys.path.insert(0, str(Path.cwd()))
        sys.modules.pop(rest[0], None)  # `runpy` warns of a module that has been imported
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first.startswith("-"):
        run_python(*rest)
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, str(Path(first).parent))
        runpy.run_path(first, run_name="__main__")
