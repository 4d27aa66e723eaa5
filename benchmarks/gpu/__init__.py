"""The parts of benchmarks/gpu.sh. It starts run.py, which must work before verikern is built."""
