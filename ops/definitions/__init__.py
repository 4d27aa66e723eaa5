"""One op a file. Its line here enrols it, and exports its spec and the class of its kernels.

Reports list the ops in this order.
"""

# ruff: noqa: F403, I001
from ..op import Op
from .linear import *
from .head_linear import *
from .experts import *
from .ungated_experts import *
from .quantize import *
from .repack import *
from .route import *
from .reweight import *
from .rms_norm import *
from .rope import *
from .kv_write import *
from .attention import *
from .latent_write import *
from .latent_attention import *
from .selective_scan import *
from .short_conv import *
from .delta_rule import *
from .gate import *
from .add import *
from .softcap import *
from .sample import *
from .kv_gather import *
from .kv_copy import *
from .kv_export import *
from .kv_import import *

DEFINITIONS = {op.name: op for op in (kind() for kind in Op.__subclasses__())}
#: Each op's reference, as a kernel.
REFERENCE = {name: op.kernel for name, op in DEFINITIONS.items()}
