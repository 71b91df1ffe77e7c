"""What a device is and what state it is in. Everything here only reads."""

import logging
import platform
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from compressnas.devices.transport import Transport, has_posix_shell
from compressnas.errors import InputError, TargetError
from compressnas.files import content_key

RETAKES = 4
POLL_SECONDS = 2.0

_SCRIPT = r"""exec 2>/dev/null
say() { key=$1; shift; echo "$key=$(echo "$@" | tr '\n' ' ')"; }
say machine "$(uname -m)"
say board "$(getprop ro.product.model || tr -d '\0' </sys/firmware/devicetree/base/model)"
say system "$(head -n 1 /etc/nv_tegra_release || getprop ro.build.version.release)"
say power_mode "$(PATH=$PATH:/usr/sbin nvpmodel -q | sed -n 's/^NV Power Mode: //p')"
[ -e /system/bin/linker64 ] && say libc bionic
for path in /sys/devices/system/cpu/cpufreq/policy*; do
  [ -d "$path" ] && say cluster $(cat "$path/cpuinfo_max_freq" "$path/related_cpus")
done
for path in /sys/devices/system/cpu/cpufreq/policy*/scaling_cur_freq /sys/class/devfreq/*/cur_freq; do
  read -r value <"$path" && echo "clock=${path%/*} $value"
done
for path in /sys/class/thermal/thermal_zone*; do
  read -r kind <"$path/type" && read -r value <"$path/temp" && echo "temperature=$kind $value"
done
for path in /sys/class/thermal/cooling_device*; do
  read -r kind <"$path/type" && read -r value <"$path/cur_state" && echo "cooling=$kind $value"
done
for path in /sys/class/hwmon/*/oc*_event_cnt; do read -r value <"$path" && echo "over_current=$value"; done
vcgencmd get_throttled
dumpsys thermalservice | sed -n 's/^Thermal Status: /thermal_status=/p
  s/.*mValue=\([0-9.]*\),.*mName=\([^,]*\),.*/celsius=\2 \1/p'
sed '/^$/q' /proc/cpuinfo | sed 's/^/cpuinfo=/'
true"""

_PI_FLAGS = ("under-voltage", "a capped clock", "throttling", "its soft temperature limit")
_SLOWING = re.compile(r"cpufreq|devfreq|(cpu|gpu)-balanced")  # A fan is a cooling device too.


@dataclass(frozen=True)
class State:
    """What a board said about itself at one moment."""

    facts: dict[str, list[str]]
    over_current_events: int = 0  # During our measurements so far.

    @classmethod
    def parse(cls, text: str) -> State:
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

    @property
    def over_current_count(self) -> int:
        """A Jetson's brief slow-downs against current peaks, since it started."""
        return sum(int(count) for count in self.facts.get("over_current", ()) if count.isdigit())

    def record(self) -> dict[str, Any]:
        heat = {name: value / 1000 for name, value in self.readings("temperature").items()} | self.readings("celsius")
        clocks = {
            name: value / (1e3 if name.startswith("policy") else 1e6) for name, value in self.readings("clock").items()
        }
        found: dict[str, Any] = {key: self.first(key) for key in ("board", "system", "power_mode")}
        found |= {"clocks_mhz": clocks, "celsius": heat, "over_current_events": self.over_current_events}
        return {key: value for key, value in found.items() if value}


class Board:
    """The machine at the end of a transport, with its latest state."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._local = transport.target.transport == "local"
        self.state = self._read()

    def _read(self) -> State:
        if self._local and not has_posix_shell():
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
        cores = f", {self.transport.target.cores} cores" if self.pinning else ""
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
        speeds = sorted(clusters)
        chosen: list[int] = []
        for speed in speeds[:0:-1] if target.cores == "big" else speeds[:1]:
            if len(chosen) < target.threads:
                chosen += clusters[speed]
        if len(chosen) < target.threads:
            raise InputError(
                f"{self.transport.name} has only {len(chosen)} {target.cores} cores; give fewer --threads."
            )
        return f"taskset {sum(1 << core for core in chosen):x} "

    def _update_state(self, before: State) -> None:
        """Plain inference sets off over-current events, so waiting cannot avoid them. They are only counted."""
        after = self._read()
        events = max(after.over_current_count - before.over_current_count, 0)
        if events and not self.state.over_current_events:
            logging.getLogger(__name__).warning(
                "%s slows down against over-current while it runs the model, and the times include that; "
                "a lower power mode or a stronger supply may avoid it.",
                self.transport.name,
            )
        self.state = replace(after, over_current_events=self.state.over_current_events + events)

    def steadily[Taken](self, take: Callable[[], Taken]) -> Taken:
        """Wait out throttling, and take again whatever it touched."""
        patience = self.transport.target.cooling_timeout_s
        if not (patience and self.state.senses_throttling):
            return take()
        deadline = time.monotonic() + patience
        cause = None
        for attempt in range(RETAKES):
            time.sleep(attempt * POLL_SECONDS)
            before = self._read()
            while before.throttling and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
                before = self._read()
            if cause := before.throttling:
                break
            taken = take()
            self._update_state(before)
            if not (cause := self.state.throttling):
                return taken
        raise TargetError(
            f"{self.transport.name} stays throttled ({cause}); mend its cooling or power supply, "
            "or set the target's cooling_timeout_s to 0 to time it as it is."
        )
