"""The KV benchmark runs, and counts the right bytes. No speed is judged."""

import json

import verikern as vk
from verikern.bench import kv
from verikern.reference.formats.kv_formats import KV_FORMATS


def test_it_reports_both_workloads_of_every_format():
    rows = kv.run("cpu", kv.Sizes(seqs=2, context=32, calls=1, timings=1))
    assert json.loads(json.dumps(rows)) == rows
    expected = []
    for name in KV_FORMATS:
        pages = vk.PagedKVCache(4, 16, 8, 128, name).nbytes
        expected += [(name, "write", pages + 64 * 4096), (name, "decode attention", pages + 32768)]
    assert [(row["format"], row["workload"], row["bytes"]) for row in rows] == expected
    assert len(kv.format(rows).splitlines()) == 2 + len(rows)
    for share, verdict in ((0.69, "misses 70%"), (0.7, "meets 70%")):
        assert kv.format([rows[0] | {"share": share, "target": kv.TARGET_SHARE}]).endswith(verdict)
