"""CIB inside a model's own forward pass.

`attach` builds a `CIBLoss` with the `Options` that suit the model, and a `Handle` hooks it in. In each training pass:

    Handle._before   starts the hooks that read the tokens
    Handle._after    runs the loss on them, and adds it to the model's
      Fitter.run     scores the critic, which the user's graph sees as a constant, and then updates it: in three
                     kernels if it is two plain layers, and otherwise by autograd and `_adam`
      Diagnostics    watch whether the regulariser has an effect

`_saving` puts the regulariser's state in the model's state dict and in `cib_state.pt`, and `_term` joins a Trainer.
"""

from ._attach import attach, prepare_trainer
from ._handle import Handle, find_handle, paused
