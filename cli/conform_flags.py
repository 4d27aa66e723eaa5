"""The flags of `verikern conform`."""

from argparse import ArgumentParser


def add(sub: ArgumentParser) -> None:
    flag = sub.add_argument
    flag("kernels", nargs="*", metavar="KERNEL", help="such as linear, avx2 or 'kv_*/cuda'")
    which = sub.add_mutually_exclusive_group().add_argument
    which("--all", action="store_true", help="every case, and not a sample; it takes minutes")
    which("--case", default="*", metavar="ID", help="one case, or those that match a pattern")
    which("--replay", metavar="FILE", help="rerun a call that --debug shadow saved")
    flag("--junit", metavar="FILE", help="also write the results as JUnit XML")
    flag(
        "--require",
        action="append",
        default=[],
        metavar="BACKEND",
        help="fail unless it ran on hardware; may be repeated",
    )
