#!/usr/bin/env bash
# Builds an sdist and from it one wheel, installs them outside the checkout, and checks each.
set -euo pipefail
root=$PWD work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

environment() {  # PYTHON NAME REQUIREMENT...
  "$1" -m venv "$2"
  "$2/bin/pip" install --quiet --no-compile "${@:3}"
}
check() {  # PYTHON WHAT: installs WHAT beside that Python's packages
  rm -rf site
  "$1" -m pip install --quiet --no-deps --target site "$2"
  (cd site && "$1" -c "import lateops._cpu, os; assert lateops.__file__.startswith(os.getcwd())" && "$1" -m lateops check)
}

environment "$root/.venv/bin/python" builder build auditwheel cibuildwheel
for platform in linux macos windows; do  # which only shows that the configuration selects some wheels
  builder/bin/cibuildwheel --print-build-identifiers --platform $platform "$root" | grep cp315
done
builder/bin/python -m build --outdir dist "$root" > build.log
wheel=$(echo "$work"/dist/*.whl)
# A wheel that needed any library beyond a manylinux system's would only get the tag "linux".
audit=$(builder/bin/auditwheel show "$wheel" | tr '\n' ' ')
echo "$audit"
[[ $audit =~ platform\ +tag:\ +\"manylinux ]]

check "$root/.venv-hosts/bin/python" "$wheel"
check "$root/.venv/bin/python" "$wheel"
CUDACXX=none check "$root/.venv/bin/python" "git+file://$root"

# The latest Python, and then without Triton, as torch's CPU-only builds come.
CUDACXX=none environment python3.15 latest dist/*.tar.gz pytest hypothesis pybind11
(cd "$root" && "$work/latest/bin/pytest" -q --backends=cpu tests/test_{known_faults,layouts,torch,search}.py)
latest/bin/pip uninstall --quiet --yes triton
report=$(latest/bin/python -m lateops check)
echo "$report"
[[ $report == *"Triton is not installed"* ]]
