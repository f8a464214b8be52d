"""Models that the user supplies: a program, or a Python function."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO

from kgen_guard.core.errors import UsageError
from kgen_guard.core.text import one_line
from kgen_guard.providers.base import Model, ProviderError, Reply, Request, digest
from kgen_guard.providers.keys import redact
from kgen_guard.sandbox.processes import kill_tree

_MOST_BYTES = 16 << 20


class FunctionModel(Model):
    """Calls `function(prompt)` for the reply."""

    def __init__(self, function: Callable[[str], str]) -> None:
        self.function = function
        self.name = f"python:{getattr(function, '__name__', type(function).__name__)}"

    def answer(self, request: Request) -> Reply:
        try:
            text: object = self.function(request.prompt)
        except Exception as error:
            raise ProviderError(f"{self.name} raised {type(error).__name__}: {error}") from None
        if not isinstance(text, str):
            raise ProviderError(f"{self.name} returned {type(text).__name__}, not str")
        return Reply(text=text)


class CommandModel(Model):
    """Runs a program, with no shell: the prompt is its standard input and the reply its standard output."""

    def __init__(self, command: str) -> None:
        try:
            self.argv = shlex.split(command)
        except ValueError as error:
            raise UsageError(f"cannot split the cmd: model into words: {str(error).lower()}") from None
        if not self.argv:
            raise UsageError("the cmd: model needs a program, as in --model 'cmd:python agent.py'")
        self.argv[0] = os.path.expanduser(self.argv[0])
        if shutil.which(self.argv[0]) is None:
            if "=" in self.argv[0]:
                raise UsageError("a cmd: model runs without a shell: export its variables beforehand")
            raise UsageError(f"no such program, or it is not executable: {one_line(redact(self.argv[0]))}")
        self.name = f"cmd:{os.path.basename(self.argv[0])}"
        self.fingerprint = digest(*self.argv)

    def answer(self, request: Request) -> Reply:
        # Files, not pipes: a program may not read its prompt, or may leave a child holding its output.
        with TemporaryFile() as prompt, TemporaryFile() as output, TemporaryFile() as errors:
            prompt.write(request.prompt.encode(errors="replace"))
            prompt.seek(0)
            try:
                process = subprocess.Popen(self.argv, stdin=prompt, stdout=output, stderr=errors)
            except OSError as error:
                raise ProviderError(f"cannot start {self.name}: {error.strerror}") from None
            try:
                while process.returncode is None:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(request.seconds_left(0.1))
                    if any(os.fstat(file.fileno()).st_size > _MOST_BYTES for file in (output, errors)):
                        raise ProviderError(f"{self.name} printed more than {_MOST_BYTES >> 20} MiB")
            finally:
                if process.poll() is None:
                    kill_tree(process)
            if process.returncode:
                detail = redact(_read(errors).strip() or _read(output).strip())[-300:]
                raise ProviderError(f"{self.name} exited with status {process.returncode}: {detail}".rstrip(": "))
            return Reply(text=_read(output))


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(_MOST_BYTES).decode("utf-8-sig", "replace")
