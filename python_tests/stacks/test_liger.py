"""Liger's fused head, run by Triton's interpreter. `make test-stacks` installs both."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from transformers import Trainer

from ..backbones.families import assert_same
from ..backbones.test_trainer import cib_gradient, cib_update
from ..conftest import ROOT


@pytest.mark.skipif(not find_spec("liger_kernel"), reason="needs liger-kernel")
def test_a_step_gains_the_regularisers_gradient(tmp_path):
    """In a process of its own, since Liger patches transformers' classes."""
    subprocess.run(
        [sys.executable, "-m", __name__, tmp_path], cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


if __name__ == "__main__":
    from liger_kernel.transformers import apply_liger_kernel_to_llava

    logits = []

    class Watching(Trainer):
        def training_step(self, model, *args, **kwargs):
            hook = model.register_forward_hook(lambda module, args, output: logits.append(output.logits))
            try:
                return super().training_step(model, *args, **kwargs)
            finally:
                hook.remove()

    apply_liger_kernel_to_llava()  # the head alone
    update = cib_update(sys.argv[1], make=Watching)
    assert logits == [None] * 8, "the head was not fused"
    assert_same(update, cib_gradient(), rtol=1e-3)
