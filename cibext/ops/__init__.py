"""The fused ops: checks, registration with torch and autograd. The only code that touches the native module.

The path of one call:

1. The function looks up a plan by its arguments' shapes, strides, dtypes, devices and options (`_plans.py`). The first
   call of each kind runs the checks and lays out the result and the state, from the op's `Spec`. Batches that differ
   only in their length are of one kind, except in `l1out`.
2. An eager call on plain tensors goes straight to one autograd node. Under the compiler, export, a mode or a transform,
   or on a tensor subclass, it goes through `torch.ops.cibext` instead (`_registry.py`).
3. Either way the plan allocates, and hands the kernel its tensors by name, with a thread count or a stream.
4. Backward has its own plans, since saved tensors can come back changed. It is a registered op too, which the compiler
   can trace and whose own derivative goes through the reference (`_derivatives.py`).

Forward mode, the differentiating transforms of torch.func and a batched backward pass go through the reference too.

The kernels of `fitting.py`, `queue.py` and `roles.py` have no derivative. See `cibext/_stateful.py`.
"""

from cibext.ops._native import build_info, is_native
from cibext.ops.critic import concat_bound, critic_scores, infonce, jsd, mine, nwj
from cibext.ops.fitting import fit
from cibext.ops.gaussian import club, gaussian_skl, gaussian_skl_pairs, l1out
from cibext.ops.loss import default_loss
from cibext.ops.queue import exchange
from cibext.ops.roles import token_roles
from cibext.ops.scores import dot_bound, score_bound
from cibext.ops.tokens import normalised, token_terms, widest_normalised
