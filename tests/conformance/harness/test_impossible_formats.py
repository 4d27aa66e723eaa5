"""A case's id, which a replay file holds, cannot bring a kernel a format that none can run."""

import pytest

from verikern.conformance.harness.case_ids import parse_case
from verikern.conformance.records.linear import LinearCase


@pytest.mark.parametrize(
    "format",
    [
        "int4-g7-float16",
        "fp8-g32-float32",
        "int6-g256-float16",
        "uint4-g256-s16-float16",
        "int8-g256-s32-float16",
        "int5-g32-zp-float16",
    ],
)
def test_it_is_refused(format):
    start = "dtype=bfloat16,m=1,n=32,k=256,weights="
    assert parse_case(LinearCase, f"{start}int6-g256-s16-float16").weights.subgroup == 16
    with pytest.raises(ValueError, match="there is no weight format"):
        parse_case(LinearCase, start + format)
