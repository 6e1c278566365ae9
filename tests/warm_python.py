"""A stand-in for the ``python`` command that has already imported torch and Lightning, which takes 6 to 15 s.

A server imports them once, and nothing of ours. The command hands it its arguments, environment and open files, and a
fork of the server runs the program. The command passes signals on, and ends as the program does. It is that program's
``sys.executable`` too, so ranks that Lightning, torchrun or multiprocessing start are as quick.
"""

import fcntl
import gc
import io
import os
import pickle
import runpy
import select
import signal
import socket
import sys
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType

VARIABLE = "STEPTIME_TEST_PYTHON"
PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
MAX_FILES = 200


@contextmanager
def serving():
    """Gives the command's path. The server imports nothing until the command is first used."""
    import shlex
    import subprocess
    import tempfile

    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        command = f"{folder}/python"
        listener.bind(f"{command}.socket")
        listener.listen()
        with open(command, "w") as file:
            file.write(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__, command])} "$@"\n')
        os.chmod(command, 0o700)
        with subprocess.Popen(
            [sys.executable, __file__, "--serve", str(listener.fileno())],
            stdin=subprocess.PIPE,  # it ends when this is closed, should the tests be killed
            pass_fds=[listener.fileno()],
            env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""},
            start_new_session=True,
        ) as server:
            listener.close()
            try:
                yield command
            finally:
                server.kill()  # a loader's worker that is still alive keeps its input open


def ask(command, arguments):
    """The command's side."""
    files = []
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # the listing's own
            os.fstat(number)
            files.append(number)
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(f"{command}.socket")
        socket.send_fds(server, [b"."], files)
        server.sendall(pickle.dumps((command, arguments, dict(os.environ), os.getcwd(), files)))
        answers = server.makefile()
        pid = int(answers.readline())
        for number in PASSED_ON:
            signal.signal(number, lambda number, frame: os.kill(pid, number))
        status = int(answers.readline())
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def serve(listener):
    """The server's side. It returns only in a process that is to run a program, and gives the program's arguments."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        if "torch" not in sys.modules:
            import_libraries()
        client = listener.accept()[0]
        if not os.fork():
            listener.close()
            return start_program(client)
        client.close()
    os._exit(0)


def import_libraries():
    gc.disable()
    import_module(os.environ.get("STEPTIME_TEST_PACKAGE", "pytorch_lightning"))
    import_module("torch._dynamo")
    gc.freeze()
    gc.enable()


def start_program(client):
    received = socket.recv_fds(client, 1, MAX_FILES)[1]
    with client.makefile("rb") as request:
        command, arguments, environment, folder, files = pickle.load(request)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        try:
            for number in received:
                os.close(number)
            watch(client, pid)
        finally:
            os._exit(0)
    client.close()
    take_files(received, files)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.executable = command
    import_module("multiprocessing").set_executable(command)
    sys.path[1:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    for name in ("lightning_fabric.utilities.rank_zero", "lightning.fabric.utilities.rank_zero"):
        if module := sys.modules.get(name):  # it reads the rank as it is imported
            module.rank_zero_only.rank = module._get_rank() or 0
    return arguments


def watch(client, pid):
    """Tells the command how the program ended, or kills the program if the command was killed."""
    with suppress(OSError):
        client.sendall(b"%d\n" % pid)
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if select.select([client], [], [], 0.02)[0]:
            os.kill(pid, signal.SIGKILL)
    client.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))


def take_files(received, numbers):
    """Gives each file the number that it has in the command."""
    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in received]
    for file in received:
        os.close(file)
    for file, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    for name, number in (("stdout", 1), ("stderr", 2)):  # the server's may have been files, which seek
        stream = getattr(sys, name)
        raw = io.FileIO(number, "w", closefd=False)
        stream.__init__(raw, stream.encoding, stream.errors, write_through=True)


def run(arguments):
    while arguments[0].startswith("-") and arguments[0] not in ("-c", "-m"):  # such as -u and -B
        del arguments[0]
    sys.modules["__main__"] = main = ModuleType("__main__")
    if arguments[0] == "-c":
        sys.argv, sys.path[0] = ["-c", *arguments[2:]], ""
        exec(arguments[1], vars(main))
    elif arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], os.getcwd()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.abspath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        run(serve(socket.socket(fileno=int(sys.argv[2]))))
    else:
        ask(sys.argv[1], sys.argv[2:])
