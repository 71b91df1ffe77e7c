"""The cached table of each device."""

import pytest

from compressnas.devices.base import Identity
from compressnas.latency.table import Signature, TableFile, read_table


@pytest.mark.parametrize("change", [{"device": "b"}, {"runtime": "b"}, {"threads": 2}, {"power_mode": "MAXN"}])
def test_another_device_has_another_cached_table(change):
    identity = Identity(device="a", runtime="a", threads=1)
    assert TableFile(identity).path != TableFile(identity.model_copy(update=change)).path


def test_only_a_cached_table_forgets_its_oldest_entries(tmp_path, monkeypatch):
    monkeypatch.setattr("compressnas.latency.table.MAX_CACHED_ENTRIES", 8)
    identity = Identity(device="crowded", runtime="a", threads=1)
    for path, kept in ((None, range(6, 10)), (tmp_path / "mine.json", range(1, 10))):
        with (file := TableFile(identity, path)) as table:
            table.add((Signature("Gemm", "float", 1, 1, 1, width), 1.0) for width in range(1, 10))
        assert [entry.signature.outputs for entry in read_table(file.path).entries] == list(kept)
