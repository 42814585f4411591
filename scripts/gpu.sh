#!/usr/bin/env bash
# Builds, tests and times the GPU back ends from a bare checkout, with no network.
#
#   scripts/gpu.sh FOLDER [STAGE...]
#
# Each stage can run alone. All of them, the most valuable first:
STAGES="build cuda bench example triton models sanitize huge bench-compile models-compile"
#
# A stage is stopped after STAGE_SECONDS (480), and the whole run after TOTAL_SECONDS (1200).
# FOLDER gets log.txt, the benchmarks' rows.jsonl, and a table.md and chart.png made from those rows.
# The Python on PATH needs torch and the packages of the test extra. MNIST names a folder for the
# example. REHEARSE=1 checks this script without a GPU: on the emulator, the interpreter and tiny
# CPU tensors, with a sample of the tests and of the slower benchmarks.
set -euo pipefail
[ $# -ge 1 ] || { sed -n '2,13p' "$0"; exit 2; }
mkdir -p "$1"
out=$(cd "$1" && pwd)
shift
data=(${MNIST:+--data "$(realpath "$MNIST")"})
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD PYTHONUNBUFFERED=1

cuda=cuda
triton=triton
device=cuda
tests=(python -m pytest -q --tb=short --maxfail=20)
bench=(python -m bench --gpu --append --out "$out")
sanitizer=(compute-sanitizer --error-exitcode 1 --kernel-name kns=fastreg --tool)
sample=()
too_slow=()
one_case=()
if [ -n "${REHEARSE:-}" ]; then
  cuda=emulator
  triton=interpreter
  device=cpu
  bench+=(--rehearse)
  sanitizer=(env -u)
  sample=(tests/nn/test_modules.py)
  too_slow=(--collect-only -q)
  one_case=(-k "relu-c64s56-256x64x56x56-f32 or encoder") # it replaces a stage's own -k
fi

# Triton compiles a kernel for each combination of options, so its tests want many processes.
# Their idle threads must not spin, or the processes starve each other.
parallel() {
  OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive "${tests[@]}" -n auto --maxprocesses 12 "$@"
}

# The table is printed once, at the end.
benchmark() { "${bench[@]}" "$@" | grep -v '^|'; }

stage() {
  case $1 in
    build) python -m fastreg ;;
    cuda) parallel --backends "$cuda,$cuda-grid" "${sample[@]}" ;;
    bench) benchmark --no-compile ;;
    example) python -m tests.backends "$cuda" examples/mlp.py --device $device --epochs 1 "${data[@]}" ;;
    triton) parallel --backends "$triton" --hypothesis-profile brief "${sample[@]}" ;;
    models) benchmark --models --no-compile "${one_case[@]}" ;;
    sanitize)
      # Without torch's allocator each tensor is an allocation of its own, whose edges are seen.
      for tool in memcheck racecheck synccheck; do
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${sanitizer[@]}" $tool "${tests[@]}" "${too_slow[@]}" \
          --backends "$cuda,$cuda-grid" --hypothesis-profile brief \
          -k "test_matches_float64 or test_max_norm or test_the_norm_of or (test_every_plan and bfloat16)"
      done ;;
    huge) "${tests[@]}" "${too_slow[@]}" -m slow --backends "$cuda,$triton" ;;
    bench-compile)
      benchmark -k "(relu- or add-) and ((nhwc and bf16) or (f32 and not nhwc))" "${one_case[@]}" ;;
    models-compile)
      benchmark --models -k "(resnet18 or mobilenet_v2) and nhwc or encoder" "${one_case[@]}" ;;
    *) echo "unknown stage $1; the stages are $STAGES" && return 2 ;;
  esac
}

if [ -n "${IN_STAGE:-}" ]; then
  stage "$1"
  exit
fi

log() { tee -a "$out/log.txt"; }
failed=()
for name in ${*:-$STAGES}; do
  left=$((${TOTAL_SECONDS:-1200} - SECONDS))
  limit=$((left < ${STAGE_SECONDS:-480} ? left : ${STAGE_SECONDS:-480}))
  if [ $limit -le 0 ]; then
    failed+=("$name (not started)")
    continue
  fi
  echo "== $name, at $SECONDS s" | log
  IN_STAGE=1 MNIST=${data[1]:-} timeout -k 5 $limit scripts/gpu.sh "$out" "$name" 2>&1 | log || {
    [ $? -eq 124 ] && failed+=("$name (out of time)") || failed+=("$name")
  }
done
[ ! -s "$out/rows.jsonl" ] || python -m bench --out "$out" --report
echo "== done at $SECONDS s; ${#failed[@]} stages failed${failed:+: ${failed[*]}}" | log
[ ${#failed[@]} -eq 0 ]
