"""How shell commands reach a device: on this machine, over SSH or over adb. Each has a time-out."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, cast

from compressnas.devices.targets import Target
from compressnas.errors import InputError, TargetError

READY = "compressnas-ready"  # Login scripts may print anything before it.
KILLED = 128 + 9
JOB_FILE = "job.pid"

# Once this command's input ends, so also when we are killed or cut off, the device ends our job and removes our folder.
_KEEPER = f"""for TMPDIR in /data/local/tmp "$TMPDIR" /tmp; do [ -w "$TMPDIR" ] && break; done
folder=$(mktemp -d "$TMPDIR/compressnas.XXXXXX") || exit
trap 'kill $(cat "$folder/{JOB_FILE}") 2>/dev/null; rm -rf "$folder"' EXIT; trap exit HUP TERM PIPE
echo {READY}; echo "$folder"; cat >/dev/null"""

_FIXES = {
    "Host key verification failed": "connect once with ssh and check its key",
    r"Permission denied \(": "add your key with ssh-copy-id",
    "unauthorized|still authorizing": "accept the USB debugging prompt on the phone",
    "more than one device": "name one, as adb://SERIAL",
    "no devices|device .*not found|offline": "check `adb devices`",
    "No space left": "free some space there",
    # Newer systems let pip install only into a virtual environment.
    "No module named": "run `python3 -m venv ~/venv && ~/venv/bin/pip install {runtime}` there, "
    "and add ?python=~/venv/bin/python to the address",
    r"python\S*: .*not found": "install Python 3 there, or set the target's `python`",
    "trtexec.*not found": "install JetPack's libnvinfer-bin there, or set the target's `trtexec`",
}


def has_posix_shell() -> bool:
    return os.name == "posix" and shutil.which("sh") is not None


def _require_posix_shell() -> None:
    if not has_posix_shell():
        raise TargetError("This target needs a POSIX system with `sh`; on Windows, run compressnas inside WSL.")


def tracked(command: str) -> str:
    """A script for a long and silent command, which would otherwise run on after a time-out or Ctrl-C.

    The next such script ends it, and so does the end of the connection. The script's status is the command's.
    """
    return f"""kill $(cat {JOB_FILE} 2>/dev/null) 2>/dev/null
{command} &
job=$!; echo $job >{JOB_FILE}; wait $job; status=$?
[ "$(cat {JOB_FILE})" != $job ] || rm {JOB_FILE}; (exit $status)"""


class Process:
    """A command on the device, with its input and output open."""

    def __init__(self, transport: Transport, command: list[str], on_terminal: bool = False) -> None:
        self._transport = transport
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        # Ctrl-C is ours to handle, and verifying the best model so far still needs the connection. A client of ssh's
        # shared connection catches it even when told to ignore it, so it must be outside the terminal's process group.
        self.popen = subprocess.Popen(
            ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            process_group=None if on_terminal else 0,
        )
        self.input = cast(IO[bytes], self.popen.stdin)
        self.output = cast(IO[bytes], self.popen.stdout)

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Turns an early end of the pipes, or none in time, into an error with the cause."""
        late = threading.Event()

        def give_up() -> None:
            late.set()
            self.popen.kill()
            self._transport.abort()

        watchdog = threading.Timer(seconds, give_up)
        watchdog.start()
        try:
            yield
        except (EOFError, BrokenPipeError) as error:
            self.popen.wait()
            hung = f"{self._transport.name} did not answer in {seconds:.0f} s; check it, or raise its time-out."
            raise TargetError(hung if late.is_set() else self._cause()) from error
        finally:
            watchdog.cancel()

    def await_ready(self) -> None:
        if not any(line.rstrip().endswith(READY.encode()) for line in self.output):
            raise EOFError

    def _cause(self) -> str:
        self._errors.seek(0)
        text = self._errors.read().decode(errors="replace")
        status = self.popen.returncode
        if status == KILLED:
            return f"{self._transport.name} killed the measurement, probably for lack of memory; free some there."
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        for sign, fix in _FIXES.items():
            if line := next((line for line in lines if re.search(sign, line)), None):
                advice = fix.format(runtime=self._transport.target.runtime)
                return f"{self._transport.name} failed ({line[:300]}); {advice}."
        cause = lines[-1][:300] if lines else "the connection was lost" if status in (0, 255) else f"status {status}"
        return f"{self._transport.name} failed ({cause}); check it and run again, which resumes."

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self.input.close()
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(3)
        self.popen.kill()
        self.popen.wait()
        self.output.close()
        self._errors.close()


class Transport:
    """Runs commands on this machine. Subclasses say how a command gets to another."""

    name = "This machine"
    prompts = False  # Whether the first command may ask for a password.

    def __init__(self, target: Target) -> None:
        self.target = target
        self._resources = ExitStack()
        self._keeper: Process | None = None

    def _command(self, script: str, first: bool = False) -> list[str]:
        return ["sh", "-c", script]

    @cached_property
    def folder(self) -> str:
        """Private, and gone when the transport closes."""
        _require_posix_shell()
        self._keeper = keeper = Process(self, self._command(_KEEPER, first=True), on_terminal=self.prompts)
        self._resources.callback(keeper.close)
        with keeper.within(self.target.timeout_s):
            keeper.await_ready()
            return keeper.output.readline().decode().rstrip("\r\n")

    def _start(self, script: str) -> Process:
        # The status is passed on by the shell, since ssh would not tell a kill from a lost connection.
        start = f"cd {shlex.quote(self.folder)} || exit; export ORT_DISABLE_TELEMETRY=1; echo {READY}"
        return Process(self, self._command(f"{start}\n{script}\nexit $?"))

    def start(self, script: str) -> Process:
        """Leave a command running in the folder until the transport closes."""
        process = self._start(script)
        self._resources.callback(process.close)
        with process.within(self.target.timeout_s):
            process.await_ready()
        return process

    def run(self, script: str, content: bytes = b"", seconds: float | None = None) -> bytes:
        """Run a command in the folder, and return what it prints."""
        process = self._start(script)
        try:
            with process.within(seconds or self.transfer_seconds(len(content))):
                process.await_ready()
                process.input.write(content)
                process.input.close()
                printed = process.output.read()
                if process.popen.wait():
                    raise EOFError
            return printed
        finally:
            process.close()

    def transfer_seconds(self, size: int) -> float:
        return self.target.timeout_s * (1 + size / 50e6)

    def put(self, name: str, content: bytes) -> None:
        self.run(f"cat > {shlex.quote(name)}", content)

    def abort(self) -> None:
        if self._keeper and self.target.transport != "local":  # Killing a local keeper would leave its folder.
            self._keeper.popen.kill()

    def close(self) -> None:
        self._resources.close()


def _require(program: str, package: str) -> None:
    _require_posix_shell()
    if shutil.which(program) is None:
        raise TargetError(f"There is no `{program}` on this machine; install {package}.")


class Ssh(Transport):
    """Runs commands through the OpenSSH client, over the connection that the first one opens."""

    prompts = True

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if not target.host:
            raise InputError("The target has no host; give its address too, as in ssh://user@host/jetson-orin.")
        _require("ssh", "OpenSSH's client")
        self.name = target.host
        # Not the usual temporary folder, whose path can be too long for a socket.
        self._socket = Path(self._resources.enter_context(tempfile.TemporaryDirectory(dir="/tmp")), "ssh")

    def _command(self, script: str, first: bool = False) -> list[str]:
        target = self.target
        options = {"ControlMaster": "yes" if first else "no", "ControlPath": self._socket, "ControlPersist": "no"}
        options |= {"ServerAliveInterval": "15", "ConnectTimeout": "20", "RemoteCommand": "none"}
        if not (first and sys.stdin and sys.stdin.isatty()):
            options["BatchMode"] = "yes"
        command = ["ssh", "-T", *(f"-o{key}={value}" for key, value in options.items())]
        command += ["-F", str(Path(target.ssh_config).expanduser())] if target.ssh_config else []
        command += ["-p", str(target.port)] if target.port else []
        return [*command, "--", target.host, f"sh -c {shlex.quote(script)}"]


class Adb(Transport):
    """Runs commands on a phone through `adb shell`."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        _require("adb", "Android's platform tools")
        self.name = target.serial or "The phone"

    def _command(self, script: str, first: bool = False) -> list[str]:
        serial = ["-s", self.target.serial] if self.target.serial else []
        return ["adb", *serial, "shell", "-T", "-e", "none", script]


TRANSPORTS = {"local": Transport, "ssh": Ssh, "adb": Adb}
