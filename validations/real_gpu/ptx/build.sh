#!/bin/bash
# Rebuilds the PTX files beside this script. Needs nvcc 12.9.
set -euo pipefail
cd "$(dirname "$0")"
ptx() { nvcc -ptx -arch=compute_75 "$@" kernel.cu -o - | sed "s|$PWD|.|"; }
ptx -lineinfo >lineinfo.ptx
ptx -G >debug.ptx
ptx | sed 's/^\.version .*/.version 9.5/' >too-new.ptx
