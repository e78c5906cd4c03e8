"""The fused ops: checks, registration with torch and autograd. The only code that touches the native module."""

from cibext.ops._native import build_info
from cibext.ops._native import is_native as is_native
from cibext.ops.critic import critic_scores, infonce, jsd, mine, nwj
from cibext.ops.gaussian import club, gaussian_skl, gaussian_skl_pairs, l1out
from cibext.ops.loss import default_loss as default_loss
from cibext.ops.tokens import normalised as normalised
from cibext.ops.tokens import token_terms as token_terms
from cibext.ops.tokens import widest_normalised as widest_normalised

__all__ = [
    "build_info",
    "club",
    "critic_scores",
    "gaussian_skl",
    "gaussian_skl_pairs",
    "infonce",
    "jsd",
    "l1out",
    "mine",
    "nwj",
]
