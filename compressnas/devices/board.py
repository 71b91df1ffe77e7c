"""What a device is and what state it is in. Everything here only reads."""

import platform
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from compressnas.devices.transport import Transport
from compressnas.errors import InputError, TargetError
from compressnas.files import content_key

Taken = TypeVar("Taken")

RETAKES = 4
POLL_SECONDS = 2.0

_SCRIPT = r"""exec 2>/dev/null
say() { key=$1; shift; echo "$key=$(echo "$@" | tr '\n' ' ')"; }
say machine "$(uname -m)"
say board "$(getprop ro.product.model || tr -d '\0' </sys/firmware/devicetree/base/model)"
say system "$(head -n 1 /etc/nv_tegra_release || getprop ro.build.version.release)"
say power_mode "$(PATH=$PATH:/usr/sbin nvpmodel -q | sed -n 's/^NV Power Mode: //p')"
[ -e /system/bin/linker64 ] && say libc bionic
for own in /sys/devices/system/cpu/cpufreq/policy*; do
  [ -d "$own" ] && say cluster $(cat "$own/cpuinfo_max_freq" "$own/related_cpus")
done
for own in /sys/devices/system/cpu/cpufreq/policy*/scaling_cur_freq /sys/class/devfreq/*/cur_freq; do
  read -r value <"$own" && echo "clock=${own%/*} $value"
done
for own in /sys/class/thermal/thermal_zone*; do
  read -r kind <"$own/type" && read -r value <"$own/temp" && echo "temperature=$kind $value"
done
for own in /sys/class/thermal/cooling_device*; do
  read -r kind <"$own/type" && read -r value <"$own/cur_state" && echo "cooling=$kind $value"
done
for own in /sys/class/hwmon/*/oc*_event_cnt; do read -r value <"$own" && echo "over_current=$value"; done
vcgencmd get_throttled
dumpsys thermalservice | sed -n 's/^Thermal Status: /thermal_status=/p
  s/.*mValue=\([0-9.]*\),.*mName=\([^,]*\),.*/celsius=\2 \1/p'
sed '/^$/q' /proc/cpuinfo | sed 's/^/cpuinfo=/'
true"""

_PI_FLAGS = ("under-voltage", "a capped clock", "throttling", "its soft temperature limit")
_SLOWING = re.compile(r"cpufreq|devfreq|(cpu|gpu)-balanced")  # A fan is a cooling device too.


@dataclass(frozen=True)
class State:
    facts: dict[str, list[str]]

    @classmethod
    def parse(cls, text: str) -> "State":
        facts: dict[str, list[str]] = {}
        for key, _, value in (line.partition("=") for line in text.splitlines()):
            if value.strip():
                facts.setdefault(key, []).append(value.strip())
        return cls(facts)

    def first(self, key: str) -> str:
        return self.facts.get(key, [""])[0]

    def readings(self, key: str) -> dict[str, float]:
        pairs = (line.rpartition(" ") for line in self.facts.get(key, ()))
        return {name.rpartition("/")[2]: float(value) for name, _, value in pairs if re.fullmatch(r"-?[\d.]+", value)}

    @property
    def _slowing(self) -> dict[str, float]:
        return {kind: level for kind, level in self.readings("cooling").items() if _SLOWING.search(kind)}

    @property
    def senses_throttling(self) -> bool:
        return bool(self._slowing or self.facts.keys() & {"throttled", "thermal_status", "over_current"})

    @property
    def throttling(self) -> str | None:
        causes = [cause for bit, cause in enumerate(_PI_FLAGS) if int(self.first("throttled") or "0", 16) >> bit & 1]
        causes += [f"thermal status {status}" for status in self.facts.get("thermal_status", ()) if status != "0"]
        return next(iter(causes + [f"cooling by {kind}" for kind, level in self._slowing.items() if level > 0]), None)

    def record(self) -> dict[str, Any]:
        heat = {name: value / 1000 for name, value in self.readings("temperature").items()} | self.readings("celsius")
        clocks = {
            name: value / (1e3 if name.startswith("policy") else 1e6) for name, value in self.readings("clock").items()
        }
        found = {key: self.first(key) for key in ("board", "system", "power_mode")}
        return {key: own for key, own in (found | {"clocks_mhz": clocks, "celsius": heat}).items() if own}


class Board:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._local = transport.target.transport == "local"
        self.state = self._read()

    def _read(self) -> State:
        if self._local and not shutil.which("sh"):
            return State({})
        return State.parse(self.transport.run(_SCRIPT).decode(errors="replace"))

    @property
    def machine(self) -> str:
        return platform.machine() if self._local else self.state.first("machine")

    @property
    def name(self) -> str:
        """Virtual machines give many processors one name, so the instruction sets count too."""
        lines = (line.partition(":") for line in self.state.facts.get("cpuinfo", ()))
        facts = {name.strip(): value.strip() for name, _, value in lines}
        features = facts.get("flags") or facts.get("Features") or (platform.node() if self._local else "")
        named = platform.processor() if self._local and "model name" not in facts else facts.get("model name")
        name = (not self._local and self.state.first("board")) or named or "CPU"
        cores = f", {self.transport.target.cores} cores" * bool(self.pinning)
        return f"{name} ({self.machine}, {content_key(features, facts.get('CPU part'))[:6]}){cores}"

    @cached_property
    def pinning(self) -> str:
        """What goes before a command to keep it on the chosen cores: the fastest or slowest that are enough."""
        target = self.transport.target
        clusters: dict[int, list[int]] = {}
        for speed, *cores in (map(int, line.split()) for line in self.state.facts.get("cluster", ())):
            clusters.setdefault(speed, []).extend(cores)
        if target.cores == "all" or len(clusters) < 2:
            return ""
        speeds, chosen = sorted(clusters), list[int]()
        for speed in speeds[:0:-1] if target.cores == "big" else speeds[:1]:
            chosen += clusters[speed] if len(chosen) < target.threads else []
        if len(chosen) < target.threads:
            raise InputError(
                f"{self.transport.name} has only {len(chosen)} {target.cores} cores; give fewer --threads."
            )
        return f"taskset {sum(1 << core for core in chosen):x} "

    def steadily(self, take: Callable[[], Taken]) -> Taken:
        """Wait out throttling, and take again whatever it touched."""
        patience = self.transport.target.cooling_timeout_s
        if not (patience and self.state.senses_throttling):
            return take()
        deadline, cause = time.monotonic() + patience, None
        for attempt in range(RETAKES):
            time.sleep(attempt * POLL_SECONDS)
            before = self._read()
            while before.throttling and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
                before = self._read()
            if cause := before.throttling:
                break
            taken, self.state = take(), self._read()
            surged = self.state.facts.get("over_current") != before.facts.get("over_current")
            if not (cause := self.state.throttling or ("over-current" if surged else None)):
                return taken
        raise TargetError(
            f"{self.transport.name} stays throttled ({cause}); mend its cooling or power supply, "
            "or set the target's cooling_timeout_s to 0 to time it as it is."
        )
