"""Real servers that the tests start for themselves. `.ci/run` installs what they need."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ADBD = Path("/usr/lib/android-sdk/platform-tools/adbd")
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("COMPRESSNAS_ALL_RIGS") else pytest.skip)(f"needs {what}")


def need_isolation():
    works = shutil.which("unshare") and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0
    need(works, "network namespaces")


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def wait_for(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def running(command, **options):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class Rig:
    """A stand-in device, where `bin` leads the PATH, and `tmp` is its temporary folder, with an awkward name."""

    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "bin"
        self.tmp = folder / "it's $(a) folder"
        self.bin.mkdir()
        self.tmp.mkdir()
        self.environment = {"PATH": f"{self.bin}:{Path(sys.executable).parent}:/usr/bin:/bin", "TMPDIR": str(self.tmp)}

    def reset(self):
        for path in self.bin.iterdir():
            path.unlink()

    def trtexec(self, version, fault=""):
        command = shlex.join([sys.executable, str(HERE / "trtexec.py")])
        settings = f"TRT_VERSION={version} TRT_FAULT={fault} TRT_FOLDER={self.folder}"
        script(self.bin / "trtexec", f'{settings} exec {command} "$@"')

    def left_nothing(self):
        wait_for(lambda: not list(self.tmp.iterdir()))
        return True


@contextmanager
def sshd(folder):
    need(Path("/usr/sbin/sshd").exists(), "openssh-server")
    rig = Rig(folder)
    for name in ("host", "user", "stranger"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        rig.port = probe.getsockname()[1]
    exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in rig.environment.items())
    login = script(folder / "login", f'echo Welcome; export {exports}; exec sh -c "$SSH_ORIGINAL_COMMAND"')
    settings = {"ListenAddress": "127.0.0.1", "Port": rig.port, "HostKey": folder / "host", "PidFile": "none"}
    settings |= {"AuthorizedKeysFile": folder / "user.pub", "ForceCommand": login, "StrictModes": "no", "UsePAM": "no"}
    settings |= {"PasswordAuthentication": "no", "KbdInteractiveAuthentication": "no"}
    (folder / "sshd_config").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
    (folder / "known").write_text(f"[127.0.0.1]:{rig.port} {(folder / 'host.pub').read_text()}")

    def address(name="", key="user", known="known", **keys):
        config = folder / f"config-{key}-{known}"
        config.write_text(f"IdentityFile {folder / key}\nIdentitiesOnly yes\nUserKnownHostsFile {folder / known}\n")
        query = "&".join(f"{name}={value}" for name, value in ({"ssh_config": config} | keys).items())
        return f"ssh://{getpass.getuser()}@127.0.0.1:{rig.port}/{name}?{query}"

    def answers():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", rig.port)) == 0

    rig.address = address
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    with running(["/usr/sbin/sshd", "-D", "-e", "-f", folder / "sshd_config"]):
        wait_for(answers)
        yield rig


@contextmanager
def adbd(folder):
    """adbd is a shell without a password, so it and the adb server get a network namespace with only loopback."""
    need(ADBD.exists() and shutil.which("adb") and shutil.which("cc"), "adb and adbd")
    need_isolation()
    rig = Rig(folder)
    preload = folder / "loopback.so"
    base = next(Path("/usr/lib").glob("*/android/libbase.so.0"))
    subprocess.run(
        ["cc", "-shared", "-fPIC", HERE / "adbd_loopback.c", base, f"-Wl,-rpath,{base.parent}", "-o", preload],
        check=True,
    )
    with running(
        [*ISOLATED, "env", f"LD_PRELOAD={preload}", ADBD],
        env=rig.environment | {"PATH": f"{rig.environment['PATH']}:/usr/sbin:/sbin"},
    ) as daemon:
        wait_for(lambda: Path(f"/proc/{daemon.pid}/exe").resolve() == ADBD)
        (folder / "client").mkdir()
        enter = f"nsenter --target {daemon.pid} --user --net --preserve-credentials"
        quiet = f"HOME={folder} ADB_MDNS=0 ADB_USB=0 ADB_EMU=0"
        adb = script(folder / "client/adb", f'{quiet} exec {enter} {shutil.which("adb")} "$@"')
        rig.client = adb.parent
        rig.serial = "127.0.0.1:5555"
        try:
            wait_for(
                lambda: b"connected to" in subprocess.run([adb, "connect", rig.serial], capture_output=True).stdout
            )
            subprocess.run([adb, "wait-for-device"], timeout=20, check=True)
            yield rig
        finally:
            subprocess.run([adb, "kill-server"], capture_output=True)
