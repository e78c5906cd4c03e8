"""What nvcc makes of the kernels. Spills and local memory are build errors under CIBEXT_WERROR."""

import re
import shutil
import subprocess

import pytest

from .conftest import ROOT


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_token_kernels_move_16_bytes_at_a_time_and_use_no_atomics(tmp_path):
    # Every kernel reads and writes through pack.h, so the default loss's file stands for the rest.
    source, ptx = ROOT / "csrc" / "cuda" / "token_terms.cu", tmp_path / "kernels.ptx"
    subprocess.run(["nvcc", "-std=c++17", "-arch=sm_90", "-ptx", "-I", ROOT / "csrc", source, "-o", ptx], check=True)
    kernels = {text.partition("(")[0]: text for text in ptx.read_text().split(".entry ")[1:]}
    streaming = {name: text for name, text in kernels.items() if re.search("sum_moments|row_gradients", name)}
    assert len(streaming) == 6  # each direction, for 16-, 32- and 64-bit storage
    for name, text in streaming.items():
        assert re.search(r"ld\.global\.nc\.v4\.[ub]32", text), name
        assert re.search(r"st\.global\.wb\.v4\.[ub]32" if "row_gradients" in name else r"shfl\.sync", text), name
    assert not any(re.search(r"\b(atom|red)\.", text) for text in kernels.values())
