#!/usr/bin/env bash
# Both GPU backends at small shapes under compute-sanitizer, its tools side by side.
# Usage: compute_sanitizer.sh PYTHON
set -eu
export PYTORCH_NO_CUDA_MEMORY_CACHING=1  # so that each tensor's bounds are known
if ! compute-sanitizer --error-exitcode 1 "$1" -c "import torch; torch.ones(1, device='cuda').item()"; then
  echo "compute-sanitizer is missing or refuses this machine, so nothing was checked"
  exit 77
fi
jobs=()
for tool in memcheck racecheck synccheck; do
  for backend in triton cuda; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name regex='(forward|merge|query|document|dense|finish|parameter|queries|estimates|rank|survivors)_kernel' \
      "$1" -P -m pytest -q --require-gpu --backends="$backend" tests/test_accuracy.py tests/test_errors.py tests/test_triton_search.py \
      -k "(test_pairings and not pairwise) or past_one_tile and holes or on_a_gpu or triton_search" &
    jobs+=($!)
  done
done
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
exit "$status"
