#!/usr/bin/env bash
# Builds for this machine's GPU, tests, sanitises and benchmarks, offline and with the Python that it is given.
# Usage: gpu_check.sh RESULTS_FOLDER. It writes the benchmark results there, and gpu-check.log with every step's output.
#   STEPS       any of "tests sanitizers benchmarks"; all by default
#   TIME_LIMIT  seconds after which a step that is still running fails
#   DEVICE=cpu  rehearses every step that needs no GPU
set -uo pipefail
steps=${STEPS:-tests sanitizers benchmarks}
for name in $steps; do
  [[ $name =~ ^(tests|sanitizers|benchmarks)$ ]] || { echo "STEPS takes tests, sanitizers and benchmarks, not $name" >&2; exit 2; }
done
mkdir -p "$1" || exit
results=$(realpath "$1")
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} device=${DEVICE:-cuda} limit=${TIME_LIMIT:-3600} build=build/gpu-check cores=$(nproc)
logs=$build/logs
rm -rf "$logs" && mkdir -p "$logs" || exit
export PATH="$("$python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$PATH"
export CIBEXT_NATIVE=1 TORCHINDUCTOR_CACHE_DIR=$PWD/$build/inductor PYTHONUNBUFFERED=1

wanted() { [[ " $steps " == *" $1 "* ]]; }

# step NAME COMMAND...: runs it within the time limit, and notes the outcome.
step() {
  local name=$1 left=$((limit - SECONDS)) outcome
  shift
  timeout --kill-after 3 $((left > 0 ? left : 1)) "$@" >"$logs/$name.log" 2>&1
  case $? in
    0) outcome=passed ;;
    124 | 137) outcome="FAILED: out of time" ;;
    *) outcome=FAILED ;;
  esac
  echo "$name: $outcome (at $SECONDS s)" | tee -a "$logs/summary.log"
  flock "$logs" tail -v -n +1 "$logs/$name.log" >>"$results/gpu-check.log"
  [ "$outcome" = passed ] || { tail -n 25 "$logs/$name.log"; return 1; }
}
: >"$results/gpu-check.log"
trap 'tail -v -n +1 "$logs/summary.log" | tee -a "$results/gpu-check.log"' EXIT

# Without a list of architectures, the build takes those of the visible cards.
unset TORCH_CUDA_ARCH_LIST
[ "$device" = cpu ] || step gpu "$python" -c 'import torch; print(torch.cuda.get_device_name())' &
step configure cmake -S . -B $build -G Ninja -DPython_EXECUTABLE="$(command -v "$python")" \
  -DCIBEXT_CUDA="$([ "$device" = cpu ] && echo 0 || echo 1)" || exit
wait $! || exit
step build cmake --build $build || exit
step install cmake --install $build --prefix . || exit

# None of these is timed, so they share the machine, and leave the benchmarks half of the time that is left.
whole_limit=$limit
wanted benchmarks && limit=$(((SECONDS + limit) / 2))
pytest=(env OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 "$python" -m pytest -q -p no:cacheprovider)
quarter=(-n $((cores < 8 ? 0 : cores > 32 ? 8 : cores / 4)))
recipe=(python_tests/ops/test_{fitting,roles,tokens,gpu}.py) # the kernels of attach on a decoder VLM, which go first
others=$(ls python_tests/ops/test_*.py | grep -vxF "$(printf '%s\n' "${recipe[@]}")")
if wanted tests; then
  only=$([ "$device" = cuda ] && echo "cuda or test_gpu" || echo "cpu or avx or baseline")
  step doctor env OMP_NUM_THREADS=1 "$python" -m cibext doctor &
  step tests "${pytest[@]}" "${quarter[@]}" "${recipe[@]}" $others python_tests/nn/test_one_node.py -k "$only" &
  step training "${pytest[@]}" python_tests/test_training_steps.py python_tests/test_torch_internals.py \
    python_tests/test_bench.py -k "$device or test_torch_internals" &
fi
# The sanitizers slow a kernel down many times, and doctor launches every one on small inputs.
small="random_shapes or packed or aligned or padding or few_real"
for tool in $(wanted sanitizers && echo memcheck racecheck synccheck initcheck); do
  if [ "$device" = cuda ] && command -v compute-sanitizer >/dev/null; then
    # Without the caching allocator, each tensor has its own bounds. Only this package's kernels are checked, except
    # by initcheck, which must see what torch's kernels write.
    sanitize=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool --error-exitcode 1
      --target-processes all $([ $tool = initcheck ] || echo --kernel-name kns=cib))
    {
      step $tool-recipe "${sanitize[@]}" "${pytest[@]}" "${recipe[@]}" -k "cuda and ($small) and not compiled"
      step $tool-doctor "${sanitize[@]}" "$python" -m cibext doctor
    } &
  else
    echo "$tool: not run, it needs a GPU and compute-sanitizer" | tee -a "$logs/summary.log"
  fi
done
if wanted benchmarks && [ "$cores" -ge 8 ]; then
  timeout $((limit > SECONDS ? limit - SECONDS : 1)) "${pytest[@]}" -n $((cores > 16 ? 12 : cores * 3 / 4)) benchmarks \
    --device "$device" --warm-up >"$logs/warm-up.log" 2>&1 & # it only fills the compiler's cache
fi
wait
limit=$whole_limit

if wanted benchmarks; then
  # The compiler chose among its kernels by timing them on a busy card. It must choose again.
  find "$TORCHINDUCTOR_CACHE_DIR" -name '*.best_config' -delete 2>/dev/null
  step benchmarks "$python" -m pytest -q -p no:cacheprovider benchmarks --device "$device" --results "$results" \
    --time-limit $((limit - SECONDS - 30))
  step report "$python" -m benchmarks.report "$results" && cat "$logs/report.log"
fi
! grep -q FAILED "$logs/summary.log"
