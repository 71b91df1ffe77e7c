"""Build `runner.c` for a device, and push it there with ONNX Runtime's library."""

import hashlib
import io
import subprocess
import sys
import tempfile
import urllib.request
import zipfile
from importlib.util import find_spec
from pathlib import Path

from compressnas.devices.board import Board
from compressnas.errors import InputError, TargetError, first_line
from compressnas.files import cache_folder, content_key, write_whole

VERSION = "1.28.0"
ARCHIVE = (
    "https://repo1.maven.org/maven2/com/microsoft/onnxruntime/onnxruntime-android/"
    f"{VERSION}/onnxruntime-android-{VERSION}.aar"
)
ARCHIVE_SHA256 = "f351a0638696f54b35184290dbc001d66daae17281ad0b548d2c70347d53b8a9"
_ABIS = {"aarch64": "arm64-v8a", "x86_64": "x86_64"}
_ELF_MACHINES = {"aarch64": 183, "x86_64": 62}
# The linker only needs to know which of Android's libraries has each symbol.
_BIONIC = {
    "libc.so": "read write lseek open close unlink dup dup2 clock_gettime strcmp strlen strstr calloc realloc free "
    "_exit memcpy memset __libc_init",
    "libdl.so": "dlopen dlsym dlerror",
}


def _zig(folder: str, *arguments: object) -> None:
    done = subprocess.run([sys.executable, "-m", "ziglang", *map(str, arguments)], cwd=folder, capture_output=True)
    if done.returncode:
        raise TargetError(f"The runner did not build ({done.stderr.decode(errors='replace').strip()[:300]}).")


def build_runner(machine: str, bionic: bool) -> bytes:
    source = Path(__file__).with_name("runner.c")
    built = cache_folder("runners") / content_key(source.read_bytes(), machine, bionic)
    if built.exists():
        return built.read_bytes()
    if find_spec("ziglang") is None:
        raise TargetError("The runner for phones needs a compiler; install compressnas with its `android` extra.")
    with tempfile.TemporaryDirectory() as folder:
        if bionic:
            compiler = ["clang", f"--target={machine}-linux-android24", "-O2", "-fPIC", "-ffreestanding", "-c"]
            linker = ["ld.lld", "-z", "max-page-size=16384", "-z", "now"]
            for library, symbols in _BIONIC.items():
                Path(folder, "stub.c").write_text("".join(f"void {name}(void) {{}}\n" for name in symbols.split()))
                _zig(folder, *compiler, "stub.c")
                _zig(folder, *linker, "-shared", "-soname", library, "stub.o", "-o", library)
            _zig(folder, *compiler, "-fno-stack-protector", "-DBIONIC", source, "-o", "runner.o")
            _zig(folder, *linker, "-pie", "--dynamic-linker=/system/bin/linker64", "runner.o", *_BIONIC, "-o", "runner")
        else:
            target = f"--target={machine}-linux-gnu.2.28"
            _zig(folder, "cc", target, "-O2", "-s", "-fno-builtin", source, "-ldl", "-o", "runner")
        write_whole(built, Path(folder, "runner").read_bytes())
    return built.read_bytes()


def official_archive() -> bytes:
    stored = cache_folder("runners") / f"{ARCHIVE_SHA256}.aar"
    try:
        content = stored.read_bytes() if stored.exists() else urllib.request.urlopen(ARCHIVE, timeout=60).read()
    except OSError as error:
        raise TargetError(f"Cannot download {ARCHIVE} ({first_line(error)}); give it with --ort-library.") from error
    if hashlib.sha256(content).hexdigest() != ARCHIVE_SHA256:
        stored.unlink(missing_ok=True)
        raise TargetError(f"{ARCHIVE} does not match its checksum; run again, or give --ort-library.")
    if not stored.exists():
        write_whole(stored, content)
    return content


def _library(given: str | None, machine: str) -> bytes:
    """From a libonnxruntime.so, or from an Android archive."""
    try:
        content = Path(given).expanduser().read_bytes() if given else official_archive()
        if zipfile.is_zipfile(io.BytesIO(content)) and not content.startswith(b"\x7fELF"):
            content = zipfile.ZipFile(io.BytesIO(content)).read(f"jni/{_ABIS[machine]}/libonnxruntime.so")
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read --ort-library {given} ({first_line(error)}); check it.") from error
    if not content.startswith(b"\x7fELF") or int.from_bytes(content[18:20], "little") != _ELF_MACHINES[machine]:
        raise InputError(
            f"--ort-library {given} is not a library for {machine}; give that libonnxruntime.so or an .aar."
        )
    return content


def push_runner(board: Board) -> str:
    """Returns the command that starts it."""
    transport = board.transport
    bionic = board.state.first("libc") == "bionic"
    if transport.target.runtime != "onnxruntime":
        raise InputError(f"Over adb only onnxruntime runs, not {transport.target.runtime}; reach the device over SSH.")
    if board.machine not in _ABIS:
        raise TargetError(f"{transport.name} is {board.machine}; the runner needs a 64-bit system.")
    if not bionic and not transport.target.ort_library:
        raise TargetError(f"{transport.name} is not 64-bit Android; give its libonnxruntime.so with --ort-library.")
    transport.put("libonnxruntime.so", _library(transport.target.ort_library, board.machine))
    transport.run("cat > runner && chmod 700 runner", build_runner(board.machine, bionic))
    return "./runner"
