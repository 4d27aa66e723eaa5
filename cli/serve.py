import atexit
import gc
import os
import signal
from argparse import Namespace
from typing import Any

from ..engine.loading.model import Model
from ..engine.parallel.place import place_for
from ..registry import UnsupportedError
from ..server.settings import Settings
from . import shared


def run(args: Namespace) -> None:
    try:
        from ..server import serving
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"the server needs {error.name}; install it with: pip install 'verikern[serve]'"
        ) from None
    name = shared.model_name(args)
    defaults: dict[str, Any] = {"served_model_name": name}
    if (keys := os.environ.get("VERIKERN_API_KEY")) is not None:
        defaults["api_keys"] = keys.strip("\r\n").splitlines() or [""]
    settings, options = Settings(**defaults | shared.given(args, Settings)), shared.options(args)
    if place_for(options.tensor_parallel_size).rank:  # the address is on rank 0's machine
        Model(name, options).load()  # does not return
    with serving.bind(settings) as listener:
        engine = Model(name, options).load()
        server = serving.Server(engine, settings, listener)
        # Requests are cycles. Among all of torch's objects, Python would collect them seldom and
        # slowly; the collection makes it forget how many there were.
        gc.freeze()
        gc.collect()
        atexit.register(gc.unfreeze)  # or Triton's bindings report them as leaks
        received = []

        def stop(number: int, frame: object) -> None:
            received.append(number)
            server.stop()
            if len(received) > 1:
                engine.runner.hurry()

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
        server.run()
    if server.worker.died:
        raise ValueError("the engine failed while it was serving")
    if signal.SIGINT in received:
        raise KeyboardInterrupt
