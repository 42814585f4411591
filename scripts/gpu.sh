#!/usr/bin/env bash
# Builds, tests and times the GPU back ends from a bare checkout, with no network.
#
#   scripts/gpu.sh FOLDER [STAGE...]
#
# Each stage can run alone, and is stopped after eight minutes. All of them, in order:
STAGES="build cuda triton sanitize huge bench bench-compile models models-compile"
#
# FOLDER gets log.txt, and a table and a chart from each benchmark stage. The Python on PATH needs
# torch and the packages of the test and bench extras. REHEARSE=1 runs every stage without a GPU,
# on the emulator, the interpreter and tiny CPU tensors, to check this script.
set -euo pipefail
[ $# -ge 1 ] || { sed -n '2,11p' "$0"; exit 2; }
mkdir -p "$1"
out=$(cd "$1" && pwd)
shift
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD

cuda=cuda triton=triton bench=(--gpu) tests=(python -m pytest -q --tb=short --maxfail=20)
sanitizer=(compute-sanitizer --error-exitcode 1 --kernel-name kns=fastreg --tool)
if [ -n "${REHEARSE:-}" ]; then
  cuda=emulator triton=interpreter bench+=(--rehearse) sanitizer=(env -u)
  tests+=(--collect-only -q)
fi

# Triton compiles a kernel for each combination of options, so its tests want many processes.
# Their idle threads must not spin, or the processes starve each other.
parallel() { OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive "${tests[@]}" -n auto --maxprocesses 12 "$@"; }

benchmark() {
  local name=$1 scratch
  shift
  scratch=$(mktemp -d)
  python -m bench "${bench[@]}" --out "$scratch" "$@"
  cp "$scratch/table.md" "$out/$name.md"
  cp "$scratch/chart.png" "$out/$name.png"
  cp "$scratch/rows.json" "$out/$name.json"
}

stage() {
  case $1 in
    build) python -m fastreg ;;
    cuda) parallel --backends "$cuda,$cuda-grid" ;;
    triton) parallel --backends "$triton" --hypothesis-profile brief ;;
    sanitize)
      # Without torch's allocator each tensor is an allocation of its own, whose edges are seen.
      for tool in memcheck racecheck synccheck; do
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${sanitizer[@]}" $tool "${tests[@]}" \
          --backends "$cuda,$cuda-grid" --hypothesis-profile brief \
          -k "test_matches_float64 or test_max_norm or (test_every_plan and bfloat16)"
      done ;;
    huge) "${tests[@]}" -m slow --backends "$cuda" && "${tests[@]}" -m slow --backends "$triton" ;;
    bench) benchmark eager --no-compile ;;
    bench-compile) benchmark compile -k "(relu- or add-) and ((nhwc and bf16) or (f32 and not nhwc))" ;;
    models) benchmark models --models --no-compile ;;
    models-compile) benchmark models-compile --models -k "(resnet18 or mobilenet_v2) and nhwc or encoder" ;;
    *) echo "unknown stage $1; the stages are $STAGES" && return 2 ;;
  esac
}

if [ -n "${IN_STAGE:-}" ]; then
  stage "$1"
  exit
fi
failed=0
for name in ${*:-$STAGES}; do
  echo "== $name" | tee -a "$out/log.txt"
  IN_STAGE=1 timeout 480 scripts/gpu.sh "$out" "$name" 2>&1 | tee -a "$out/log.txt" || {
    echo "== $name FAILED" | tee -a "$out/log.txt"
    failed=1
  }
done
exit $failed
