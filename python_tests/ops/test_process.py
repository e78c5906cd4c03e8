"""What only a new process can show: the import, the choice of instruction set, forks and peak memory."""

import os
import subprocess
import sys

import cibext

from ..conftest import ROOT


def run(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=240)


def test_a_light_import_a_forced_instruction_set_and_a_forked_child():
    result = run(
        """
import os, signal, sys, torch, cibext
assert not {"transformers", "torch._dynamo", "matplotlib"} & set(sys.modules)
assert cibext.ops._native._cpu is cibext._C.baseline
torch.set_num_threads(2)
t = torch.randn(16, 64, 256)
value = cibext.club(t).item()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(cibext.club(t).item() != value)
print(cibext.build_info()["cpu_isa"], os.wait()[1])
""",
        CIBEXT_CPU_ISA="baseline",
    )
    assert result.stdout.split() == ["baseline", "0"], result.stderr


def test_an_unknown_instruction_set_is_refused():
    error = run("import torch, cibext", CIBEXT_CPU_ISA="avx9").stderr
    assert (
        f"CIBEXT_CPU_ISA is 'avx9', but this processor can run only {', '.join(cibext.build_info()['cpu_isas'])}"
        in error
    )


def test_16384_rows_fit_in_512_mib():
    result = run(
        """
import torch, cibext
def peak(): return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) / 1024
before = peak()
a, b = torch.randn(2, 16384, 64, requires_grad=True)
cibext.infonce(a, b, torch.randn(64) / 8).backward()
print(peak() - before)
"""
    )
    assert float(result.stdout) < 512, result.stderr


def test_one_variable_runs_the_reference_everywhere():
    code = """
import torch, cibext
from cibext.ops import _native
from python_tests.backbones.families import build
launched, cpu = set(), _native._cpu
_native._cpu = type("Watched", (), {"__getattr__": lambda _, name: launched.add(name) or getattr(cpu, name)})()
model, batch = build("llava")
handle = cibext.attach(model)
for run in (model, torch.compile(model, backend="aot_eager")):
    run(**batch).loss.backward()
cibext.CIBLoss(768)(*torch.randn(2, 4, 3, 768, requires_grad=True)).loss.backward()
assert launched == {"token_roles"} and handle.cib.fitter.critic_step == 2, launched
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"CIBEXT_REFERENCE": "1"}, check=True)
