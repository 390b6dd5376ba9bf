#!/usr/bin/env bash
# One step of `make test-gpu`, on the copy of lateops in build/gpu. Usage: gpu_step.sh STEP
# It is stopped before eight minutes have passed, and adds its output to $RESULTS/gpu.log as it goes.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD/build/gpu${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export TORCH_HOME=$PWD/build/gpu-torch  # where `tune` saves, so the user's own orders stay as they are

python=("$PYTHON" -P)
# A plan that is passed over would hide behind the next one, so here it is an error.
pytest=("${python[@]}" -m pytest -v --tb=short --require-gpu -n auto --maxprocesses=12
  --hypothesis-profile=no-shrinking -W "error:lateops is passing over")
values=(tests/test_{accuracy,known_faults}.py)
forms=(tests/test_{layouts,stored_forms,xtr,errors,search,approximate,wrapped_tensors,memory,torch,gpu}.py)

case $1 in
  check) command=("${python[@]}" -m lateops check) ;;
  bench) command=("$PYTHON" bench/run.py --minutes=5 --budget=0.1 --json="$RESULTS/gpu.json") ;;
  tune) command=("${python[@]}" -m lateops tune) ;;
  search) command=("$PYTHON" bench/corpus.py --json="$RESULTS/gpu-corpus.json") ;;
  triton-values) command=("${pytest[@]}" --backends=triton "${values[@]}") ;;
  triton-forms) command=("${pytest[@]}" --backends=triton "${forms[@]}") ;;
  triton-tiles) command=("${pytest[@]}" tests/test_triton_{forward,backward,search}.py) ;;
  triton-random) command=("${pytest[@]}" --backends=triton --examples=40 tests/test_properties.py) ;;
  cuda) command=("${pytest[@]}" --backends=cuda "${values[@]}" "${forms[@]}" tests/test_properties.py) ;;
  auto) command=("${pytest[@]}" tests/test_{gpu,torch}.py -k "not cpu and not triton and not cuda") ;;
  sanitizer) command=(tests/compute_sanitizer.sh "$PYTHON") ;;
  *) echo "unknown step: $1" >&2; exit 2 ;;
esac

mkdir -p "$RESULTS"
status=0
{ echo "== $1"; timeout --signal=INT --kill-after=15 450 "${command[@]}" 2>&1; } | tee -a "$RESULTS/gpu.log" || status=$?
if [[ $1 == tune && -d $TORCH_HOME/hub/lateops ]]; then cp "$TORCH_HOME"/hub/lateops/*.json "$RESULTS"; fi
case $status in
  0) verdict=passed ;;
  77) verdict="did not run" ;;
  124 | 137) verdict="ran out of time; run it again, and its compiled kernels will be cached" ;;
  *) verdict=failed ;;
esac
echo "== $1 $verdict" | tee -a "$RESULTS/gpu.log"
exit "$status"
