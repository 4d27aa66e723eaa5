import sys


def lines_run(step):
    """How many lines of Python `step` runs, loops included: a cost that no other process moves."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        step()
    finally:
        sys.settrace(before)
    return count
