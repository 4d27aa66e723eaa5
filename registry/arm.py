"""What Linux says that an Arm process may use."""

import re
from collections.abc import Callable

from .device import Device

_AT_HWCAP, _AT_HWCAP2 = 16, 26

# feature, as /proc/cpuinfo names it: (the entry of the auxiliary vector, the bit)
FEATURES = {
    "asimd": (_AT_HWCAP, 1),
    "asimddp": (_AT_HWCAP, 20),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}


def describe_arm(getauxval: Callable[[int], int], cpuinfo: str) -> Device:
    """Linux gives no name, but only the numbers of each kind of core's maker and design."""
    features = (name for name, (entry, bit) in FEATURES.items() if getauxval(entry) >> bit & 1)
    cores = re.findall(r"implementer\s*: (\w+).*?part\s*: (\w+)", cpuinfo, re.DOTALL)
    name = " + ".join(f"Arm {maker}:{part}" for maker, part in dict.fromkeys(cores))
    return Device("cpu", name, frozenset(features))
