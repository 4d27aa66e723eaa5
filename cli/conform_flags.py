"""The flags of `verikern conform`."""

from argparse import ArgumentParser


def add(sub: ArgumentParser) -> None:
    sub.add_argument("kernels", nargs="*", metavar="OP/KERNEL", help="such as 'linear/*'")
