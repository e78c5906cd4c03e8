"""The machine code (SASS) that was built for sm_90. Spills and local memory are build errors under CIBEXT_WERROR."""

import os
import re
import subprocess
from importlib import metadata
from typing import NamedTuple

import pytest

import cibext
from cibext.ops import _native

WIDE_LOAD, WIDE_STORE = "LDG.E.128.CONSTANT", "STG.E.128"
# What each kernel must hold, by its name. The last entry's kernels read single numbers.
NEEDS = {
    "sum_moments|sum_pairs|sum_tiles|sum_normalised|join_chunks": [WIDE_LOAD],
    "row_gradients|tile_gradients|normalised_gradients|critic_gradients|l1out_gradients": [WIDE_LOAD, WIDE_STORE],
    "merge_moments|token_totals|mean_of_groups|each_group|reduce_rows|join_rows|parameter_gradients|softmax_rows"
    "|count_nothing|sum_rows|row_slopes|score_small_rows|small_gradients|bound_of_rows|find_roles|rows_for_critic"
    "|first_layer|hidden_gradients|write_products|adam_step": [],
}
# The token kernels for aligned bfloat16 rows, and a quarter more instructions than nvcc 13.0 gives each.
ALIGNED_BF16 = r"INS0_7StorageINS0_4PackIfLi8EEELNS_5DTypeE2E"
MOST_INSTRUCTIONS = {"sum_tiles": 1980, "tile_gradients": 1900, "sum_normalised": 2370, "normalised_gradients": 2600}
FLOAT64 = ("DADD", "DMUL", "DFMA", "MUFU.RCP64H")

pytestmark = pytest.mark.skipif(
    not any(arch.startswith("9.0") for arch in cibext.build_info()["cuda_archs"]), reason="needs a build for sm_90"
)


class Instruction(NamedTuple):
    address: int
    name: str
    operands: str
    control: int  # the upper 64 of its 128 bits

    def waits_for(self, load):
        """A load sets one of six scoreboards when it is done, and each instruction has a mask of those it needs."""
        return bool((self.control >> 52) & (1 << (load.control >> 46) % 8))


@pytest.fixture(scope="module")
def kernels():
    """The instructions of each, by its mangled name."""
    (tool,) = (file.locate() for file in metadata.files("nvidia-cuda-cuobjdump") if file.name == "cuobjdump")
    command, path = [tool, "-sass", "-arch", "sm_90", _native._C.__file__], f"{tool.parent}:{os.environ['PATH']}"
    listing = subprocess.run(command, env={"PATH": path}, check=True, capture_output=True, text=True).stdout
    line = re.compile(r"/\*(\w{4,})\*/ +(?:@\S+ )?([\w.]+)(.*);.*\n +/\* (0x\w+) \*/")
    return {
        text.split()[0]: [Instruction(int(at, 16), *words, int(bits, 16)) for at, *words, bits in line.findall(text)]
        for text in listing.split("Function : ")[1:]
    }


def named(kernels, pattern):
    (code,) = (code for name, code in kernels.items() if re.search(pattern, name))
    return code


def count(code, *prefixes):
    return sum(each.name.startswith(prefixes) for each in code)


def test_rows_move_16_bytes_at_a_time_and_nothing_is_atomic(kernels):
    assert len(kernels) > 100
    for name, code in kernels.items():
        (needs,) = (needs for names, needs in NEEDS.items() if re.search(rf"\d({names})[IE]", name))
        assert all(count(code, each) for each in needs) and not count(code, "ATOM", "RED.", "REDG"), name


@pytest.mark.parametrize("name", MOST_INSTRUCTIONS)
def test_aligned_bfloat16_tokens_take_short_kernels_with_no_other_path(kernels, name):
    code = named(kernels, name + ALIGNED_BF16)
    assert not count(code, "LDG.E.U16", "STG.E.U16", *FLOAT64)
    assert len(code) <= MOST_INSTRUCTIONS[name]


@pytest.mark.parametrize("name", ["sum_normalised", "normalised_gradients"])
def test_the_next_rows_are_in_flight_while_a_pair_is_reduced(kernels, name):
    code = named(kernels, name + ALIGNED_BF16)
    jumps = [(int(each.operands.split()[-1], 16), each.address) for each in code if each.name == "BRA"]
    loops = ([each for each in code if target <= each.address <= jump] for target, jump in jumps)
    loop = min((loop for loop in loops if count(loop, WIDE_LOAD) and count(loop, "BAR.SYNC")), key=len)
    prefetch = [each for each in loop if each.name == WIDE_LOAD][-1]
    barrier = next(each for each in loop if each.address > prefetch.address and each.name.startswith("BAR.SYNC"))
    between = [each for each in loop if prefetch.address < each.address < barrier.address]
    assert len(between) > 50
    assert not [each for each in between if each.waits_for(prefetch) and not each.name.startswith("CALL")]
    assert any(each.waits_for(prefetch) for each in loop)


def test_the_closing_sums_of_the_tokens_spare_a_consumer_cards_float64_units(kernels):
    assert not count(named(kernels, "join_chunksIf"), *FLOAT64)
    totals = named(kernels, "token_totalsIf")
    assert count(totals, *FLOAT64) == count(totals, "DADD") <= 12  # one batch of a very long list, and no reduction
