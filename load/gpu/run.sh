#!/bin/sh
# Checks and measures this host's GPU, with no network: ./run [PART...]. Each part takes under 10
# minutes, and with none named all run, until one fails. Figures go to load/results.
#
#   parity    a seeded model against the portable CPU path
#   engine    passes, fine-tunes and swaps on seeded 8B shapes, with no server
#   serving   `sublet serve` on the same shapes, with 64 LoRAs
#   tests     the conformance suite and the back end's own tests, which need transformers and PEFT
#
# It needs Python with torch, Triton, NumPy and pip, a C++ compiler and CMake.
set -eu
cd "$(dirname "$0")"
python=${PYTHON:-python3}
if [ ! -e .venv/installed ]; then
  "$python" -m venv --without-pip .venv
  own=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  "$python" -c 'import sys; [print(p) for p in sys.path if p.endswith("-packages")]' >"$own/host.pth"
  install=".venv/bin/python -m pip install --quiet --no-index --no-deps --ignore-installed"
  $install --no-compile wheels/*.whl
  $install --no-build-isolation --editable .
  touch .venv/installed
fi
[ $# -gt 0 ] || set -- parity engine serving tests
for part in "$@"; do
  case $part in
    parity) .venv/bin/sublet doctor --device cuda --check ;;
    tests)
      TRITON_INTERPRET=0 .venv/bin/python -m pytest --quiet --numprocesses auto --maxprocesses 8 \
        tests/conformance tests/gpu_backend -k 'cuda or (gpu_backend and not compiling)' ;;
    engine | serving) .venv/bin/python -m load.bench "gpu-$part" ;;
    *) echo "There is no part called $part." >&2; exit 2 ;;
  esac
done
