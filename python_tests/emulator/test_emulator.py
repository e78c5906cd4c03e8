"""The CUDA kernels and launchers, compiled for the CPU. One file, so that one worker builds them, once."""

import os
import re
import subprocess
import sys
import warnings

import pytest
import torch
from torch.testing import assert_close

import cibext
from cibext import ops
from cibext.cli import main
from cibext.ops import _native, _trial

from ..backbones import families
from ..conftest import ROOT
from ..ops.cases import ALL, evaluate, make, native
from . import load

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")

BUILD = ROOT / "build" / "emulator"  # kept, so that a second run compiles only what changed
# The tests that take every path of every kernel, and that a race or an overrun would spoil.
PATHS = "random_shapes or recomputing or padding or few_real or empty or expanded or unequal or packed or aligned"


def run(*command, **variables):
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def build(target):
    run(
        "cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", "-DCIBEXT_EMULATOR=ON", f"-DPython_EXECUTABLE={sys.executable}"
    )
    run("cmake", "--build", BUILD, "--target", target)
    return BUILD / target


@pytest.fixture(scope="module")
def plain():
    return str(build("plain") / "_emulated.so")


@pytest.fixture(scope="module")
def faults():
    return build("faults")


def run_op_tests(module, *selection, **variables):
    options = ["-q", "-x", "--capture=sys", "-p", "no:cacheprovider", "-m", "kernel", *selection]
    output = run(sys.executable, "-m", "pytest", "python_tests/ops", *options, CIBEXT_TEST_EMULATOR=module, **variables)
    assert " passed" in output


def kernels_in(module):
    """The name of each compiled kernel, by its address."""
    symbols = [line.split(maxsplit=2) for line in run("nm", "--defined-only", module).splitlines()]
    kernel = re.compile(r"_ZN3cib4cuda(12_GLOBAL__N_1)?\d+[a-z0-9_]+B6kernel[^.]*")  # not its lambdas or its cold parts
    return {int(address, 16): name for address, _, name in symbols if kernel.fullmatch(name)}


def test_every_kernel_test_passes_and_every_kernel_is_launched(plain, tmp_path):
    """On a card of an H100's size, so that a run on a real one launches them all too."""
    run_op_tests(plain, CIBEXT_EMULATOR_ORDER="shuffled", CIBEXT_EMULATOR_RAN=str(tmp_path / "ran"))
    compiled, ran = kernels_in(plain), set(map(int, (tmp_path / "ran").read_text().split()))
    assert ran <= compiled.keys()
    idle = [name for address, name in compiled.items() if address not in ran]
    assert not idle, f"no op test launches:\n{run('c++filt', *idle)}"


@pytest.mark.parametrize(("order", "card"), [("forward", "tiny"), ("reverse", "usual")])
def test_other_thread_orders(plain, order, card):
    selection = f"{PATHS} or several_tiles" if card == "tiny" else PATHS
    run_op_tests(plain, "-k", selection, CIBEXT_EMULATOR_ORDER=order, CIBEXT_EMULATOR_CARD=card)


def test_under_address_and_undefined_behaviour_sanitizers():
    module = str(build("sanitized") / "_emulated.so")
    # Python was not built with the sanitizer, which must be loaded first, and finds C++'s exceptions only then.
    libraries = [run("g++", f"-print-file-name={name}.so").strip() for name in ("libasan", "libstdc++")]
    sanitizer = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    selection = "(recomputing and (nwj or l1out)) or few_real or empty or unequal or float64 or views or packed"
    selection += " or (aligned and bfloat16) or (nwj and random_shapes)"
    run_op_tests(module, "-k", selection, CIBEXT_EMULATOR_CARD="tiny", **sanitizer)


@pytest.mark.parametrize(
    ("fault", "order", "outcome"),
    [
        ("none", "shuffled", "right"),
        ("no_barrier_after_first", "reverse", "wrong"),
        ("no_barrier_after_last", "forward", "wrong"),
        ("unwritten_shared", "forward", "wrong"),
        ("divergent_shuffle", "forward", "lanes of a warp diverged"),
        ("divergent_barrier", "forward", "warps of a block diverged"),
        ("misaligned_load", "forward", "misaligned address"),
        ("misaligned_store", "forward", "misaligned address"),
        ("shared_overrun", "forward", "written past the size"),
        ("too_many_threads", "forward", "invalid configuration"),
        ("too_many_blocks", "forward", "2^31 - 1 CUDA blocks"),
        ("too_much_shared", "forward", "too much shared memory"),
    ],
)
def test_the_emulator_finds_a_planted_fault(faults, fault, order, outcome):
    assert outcome in run(faults, fault, CIBEXT_EMULATOR_ORDER=order)


@pytest.fixture
def launches(plain, tmp_path, monkeypatch):
    """Logs launches instead of running them. Calling it gives (device, stream, blocks, threads) of each so far."""
    log = tmp_path / "launches"
    monkeypatch.setenv("CIBEXT_EMULATOR_LOG", str(log))
    monkeypatch.setattr(_native, "_emulator", load(plain).cuda)
    monkeypatch.setattr(_trial, "is_due", lambda device: False)
    return lambda: [tuple(map(int, line.split())) for line in log.read_text().splitlines()]


@pytest.mark.parametrize("name", ALL)
def test_launches_at_the_papers_shape(launches, name):
    critic = "weight" in make(name)
    evaluate(native(name), make(name, 1, 64, 384) if critic else make(name, 64, 36, 768))
    expected = {"l1out": 4, "critic_scores": 3}.get(name, 4 if critic else 3)
    assert len(launches()) == expected, launches()
    # The heavy launch of each direction has a warp for each of an H100's 528 schedulers, or a block for each SM.
    assert sum(blocks >= 132 or blocks * threads >= 528 * 32 for _, _, blocks, threads in launches()) >= 2, launches()


@pytest.mark.parametrize("name", ALL)
def test_one_huge_group_fills_the_card(launches, name):
    evaluate(native(name), make(name, 1, 2304, 768))
    assert sum(blocks >= 132 for _, _, blocks, _ in launches()) >= 2, launches()


def test_a_decoders_loss_takes_eight_native_launches_and_fills_the_card(launches):
    sequence, image = torch.empty(8, 800, 2048, dtype=torch.bfloat16, requires_grad=True), torch.ones(8, 800).bool()
    cibext.CIBLoss(2048, normalize=True, critic_embed=False)(sequence, sequence, image, ~image).loss.backward()
    assert len(launches()) == 8
    assert min(launches()[0][2], launches()[-1][2]) >= 2 * 132


@pytest.mark.parametrize("batch", [1, 4])
def test_a_step_under_attach_takes_twelve_native_launches(plain, tmp_path, monkeypatch, batch):
    model, inputs = families.build("llava")
    inputs = {key: x[:batch] for key, x in inputs.items()}
    cibext.attach(model)
    model(**inputs).loss.backward()
    monkeypatch.setenv("CIBEXT_EMULATOR_LOG", str(tmp_path / "launches"))
    monkeypatch.setattr(_native, "_emulator", load(plain).cuda)
    monkeypatch.setattr(_trial, "is_due", lambda device: False)
    monkeypatch.setattr(cibext._deferred_reads, "on_host", lambda *_: None)  # nothing is computed
    for _ in range(5):  # one of them measures the gradient ratio
        model(**inputs).loss.backward()
    assert len((tmp_path / "launches").read_text().splitlines()) == 5 * 12


def run_tokens(t_v, t_l=None, normalize=False):
    sum(ops.token_terms(t_v.requires_grad_(), t_l, normalize=normalize)[:3]).backward()


def test_bfloat16_at_the_papers_shape_gives_each_multiprocessor_eight_warps(launches):
    run_tokens(*[torch.empty(64, rows, 768, dtype=torch.bfloat16) for rows in (36, 20)])
    forward, totals, backward = (blocks * threads // 32 for _, _, blocks, threads in launches())
    assert min(forward, backward) >= 8 * 132
    assert totals <= 4  # each of its warps repeats a reduction


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("length", [400, 800, 8192, 32768])
def test_no_thread_joins_more_chunks_as_a_sample_grows(launches, monkeypatch, length, normalize):
    scratch, width = [], 2048
    monkeypatch.setattr(
        _native, "_allocator", lambda _: lambda size: scratch.append(size) or torch.empty(size // 4 + 1)
    )
    run_tokens(torch.empty(1, length, width, dtype=torch.bfloat16), normalize=normalize)
    (*_, blocks, _), (*_, join_blocks, join_threads), (*_, totals_threads), _ = launches()
    chunks = blocks if normalize else blocks // (width // 128)
    assert 2 * chunks * width / 4 / (join_blocks * join_threads) <= 8  # slots for a thread, which takes four features
    assert join_blocks / totals_threads <= 4
    # Half of the scratch is written, unless a chunk has rows of both sides.
    assert sum(scratch) / 2 / (2 * length * width) <= (0.08 if not normalize else 0.26 if length < 8192 else 0.13)


def test_a_batch_of_64_rows_takes_short_critic_kernels(launches):
    evaluate(native("nwj"), make("nwj", 1, 64, 384))
    scores, joining, gradients, _ = ((blocks, threads) for _, _, blocks, threads in launches())
    assert (scores, joining, gradients) == ((64, 512), (1, 64), (192, 128))


def test_the_default_loss_takes_seven_native_launches(launches):
    tokens = [torch.randn(64, rows, 768, requires_grad=True) for rows in (36, 20)]
    cibext.CIBLoss(768)(*tokens).loss.backward()
    assert len(launches()) == 7


@pytest.mark.parametrize("name", ALL)
def test_launches_go_to_the_given_device_and_stream(launches, monkeypatch, name):
    kernels = _native._emulator

    class Elsewhere:
        def __getattr__(self, kernel):
            return lambda fields, threads, _, __, allocate: getattr(kernels, kernel)(fields, threads, 3, 77, allocate)

    monkeypatch.setattr(_native, "_emulator", Elsewhere())
    evaluate(native(name), make(name))
    assert {launch[:2] for launch in launches()} == {(3, 77)}


def test_doctor_launches_every_kernel(plain, tmp_path):
    code = f"""
import cibext.cli, python_tests.emulator
cibext.ops._native.emulate(python_tests.emulator.load({plain!r}))
cibext.cli.main(["doctor"])
"""
    assert "All checks passed" in run(sys.executable, "-c", code, CIBEXT_EMULATOR_RAN=str(tmp_path / "ran"))
    ran = set(map(int, (tmp_path / "ran").read_text().split()))
    idle = [name for address, name in kernels_in(plain).items() if address not in ran]
    assert len(ran) > 100 and not idle, f"doctor never launches:\n{run('c++filt', *idle)}"


class Card:
    """The emulator, with one kernel's output spoilt, or its launch refused. It counts the calls."""

    def __init__(self, module, kernel=None, output=None, only_if=lambda multiprocessors: True):
        self.kernels, self.fault, self.calls = load(module).cuda, (kernel, output, only_if), 0

    def __getattr__(self, name):
        def call(values, multiprocessors, *rest):
            kernel, output, only_if = self.fault
            self.calls += 1
            if name == kernel and output is None:
                raise RuntimeError("cibext: launching a CUDA kernel: too many resources requested")
            getattr(self.kernels, name)(values, multiprocessors, *rest)
            if name == kernel and only_if(multiprocessors):
                x = values[output].detach()
                x.logical_not_() if x.dtype is torch.bool else x.mul_(1.01)

        return call


@pytest.fixture
def on_card(plain, monkeypatch):
    """Makes CPU tensors run on a new `Card`, which no trial has seen."""

    def start(*fault):
        with _trial.watching():
            monkeypatch.setattr(_native, "_emulator", card := Card(plain, *fault))
        return card

    yield start
    with _trial.watching():
        pass


def trained(compiled=False):
    """The terms and gradients of three steps of the README's recipe, and the state that they leave."""
    model, batch = families.build("llava")
    handle, results = cibext.attach(model), []
    run = torch.compile(model, backend="aot_eager") if compiled else model
    for _ in range(3):
        grads = families.gradients(model, run(**batch).loss)
        results.append([{name: x for name, x in grads.items() if "projector" in name}, handle.output.loss.detach()])
    torch.compiler.reset()
    return results, torch.get_rng_state()


@pytest.mark.parametrize(
    ("kernel", "output", "compiled"),
    [
        ("token_terms_forward", "upper_v", False),
        ("token_terms_backward", "grad_t_v", False),
        ("token_terms_backward", "grad_t_v", True),
        ("token_terms_forward", None, True),
        ("token_roles", "question", False),
        ("critic_rows", "rows_l", False),
        ("critic_gradient", "grad_mean_v", True),
        ("critic_update", "weight_l", False),
        ("critic_update", None, False),
    ],
)
def test_a_wrong_kernel_is_named_once_and_the_run_goes_on_without_it(on_card, kernel, output, compiled):
    expected = trained()
    on_card(kernel, output)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(trained(compiled), expected, rtol=1e-4, atol=1e-6)
    (message,) = (str(each.message) for each in caught if "cibext's kernel" in str(each.message))
    assert "cibext doctor" in message and ("too many resources" if output is None else "off the right") in message


@pytest.mark.parametrize("name", ALL)
def test_a_fault_in_the_tiles_of_large_inputs_is_found_on_a_small_one(on_card, name):
    arguments, kernels = make(name, masked=True), {"gaussian_skl": "skl", "gaussian_skl_pairs": "skl_pairs"}
    expected, first = evaluate(native(name), arguments), next(iter(arguments))
    kernel = kernels.get(name, "scores" if name == "critic_scores" else "bound" if first == "a" else name)
    on_card(f"{kernel}_backward", f"grad_{first}", lambda multiprocessors: multiprocessors == 1)
    with pytest.warns(UserWarning, match=f"kernel for {name} is"):
        assert_close(evaluate(native(name), arguments), expected, rtol=1e-4, atol=1e-5)


def test_sound_kernels_are_tried_once_unseen_and_a_wrong_one_fails_the_doctor(on_card, capsys):
    expected, card, counts = trained(), on_card(), []
    for _ in range(2):
        assert_close(trained(), expected, rtol=1e-4, atol=1e-6)
        counts.append(card.calls - sum(counts))
    assert counts[0] > counts[1] == 3 * 6  # the roles, the tokens both ways and the critic's three
    on_card("club_backward", "grad_t")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        patch.setattr("cibext._bench.doctor.OPS", ("club", "jsd"))
        assert main(["doctor"]) == 1
    assert re.search(r"WRONG club.*\n  ok +jsd", capsys.readouterr().out)


def test_during_a_capture_an_untried_kernel_is_left_out(on_card, monkeypatch):
    card, arguments = on_card(), make("club")
    with monkeypatch.context() as patch:
        patch.setattr(_trial, "is_capturing", lambda device: True)
        captured = evaluate(cibext.club, arguments)
    assert card.calls == 0
    assert_close(evaluate(cibext.club, arguments), captured)
    assert card.calls > 2
