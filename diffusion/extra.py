"""The packages of the `diffusion` extra, which are slow to import and may be absent."""

from importlib.util import find_spec

from ..registry import UnsupportedError

_PACKAGES = {"diffusers": "diffusers", "cache-dit": "cache_dit"}


def require(package: str) -> None:
    """Refuses at once if it is not installed, and does not import it."""
    if find_spec(_PACKAGES[package]) is None:
        raise UnsupportedError(
            f"{package} is not installed; install it with: pip install 'verikern[diffusion]'"
        )
