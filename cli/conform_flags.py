"""The flags of `verikern conform`."""

from argparse import ArgumentParser, ArgumentTypeError


def add(sub: ArgumentParser) -> None:
    flag = sub.add_argument
    flag("kernels", nargs="*", metavar="KERNEL", help="such as linear, avx2 or 'kv_*/cuda'")
    which = sub.add_mutually_exclusive_group().add_argument
    which("--all", action="store_true", help="every case, and not a sample; it takes minutes")
    which("--regular", action="store_true", help="every case but the long tail and real sizes")
    which("--case", default="*", metavar="ID", help="one case, or those that match a pattern")
    which("--replay", metavar="FILE", help="rerun a call that --debug shadow saved")
    flag("--shard", type=_shard, default=(1, 1), metavar="I/N", help="one of N parts of the cases")
    flag("--no-guards", action="store_true", help="leave guarding to a sanitizer")
    flag("--junit", metavar="FILE", help="also write the results as JUnit XML")
    flag(
        "--require",
        action="append",
        default=[],
        metavar="BACKEND",
        help="fail unless it ran on hardware; may be repeated",
    )


def _shard(text: str) -> tuple[int, int]:
    place, _, count = text.partition("/")
    if not (place.isdecimal() and count.isdecimal() and 1 <= int(place) <= int(count)):
        raise ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, such as 2/8")
    return int(place), int(count)
