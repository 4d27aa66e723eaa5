"""The share of a decode step that is spent outside the C++ kernels: in Python, torch and ctypes."""

import statistics

from common import model_parser, seconds_of, time_calls

from verikern.accelerated.cpu.call import Call
from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options
from verikern.reference.sampling.sampling_params import SamplingParams

WARM_UP, STEPS = 16, 256


def main() -> None:
    args = model_parser(__doc__, quantization=True).parse_args()
    engine = Model(
        args.model, Options(quantization=args.quantization, speculative_config=None)
    ).load()
    params = SamplingParams(max_tokens=None, ignore_eos=True, seed=0)
    engine.add([engine.request(engine.prompts.prompt("Once upon a time"), params)])
    native, steps, outside = time_calls(Call, "__call__"), [], []
    for _ in range(WARM_UP + STEPS):
        native.clear()
        steps.append(seconds_of(engine.step))
        outside.append(steps[-1] - sum(native))
    step, rest = (statistics.median(times[WARM_UP:]) * 1e3 for times in (steps, outside))
    print(f"a step: {step:.2f} ms in {len(native)} native calls")
    print(f"outside them: {rest:.2f} ms, {rest / step:.1%}")


if __name__ == "__main__":
    main()
