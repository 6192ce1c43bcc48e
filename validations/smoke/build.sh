#!/bin/sh
# Usage: build.sh [kernel|load|tensor]
# Prints the PTX of that .cu file. Save it as NAME.ptx, which is compiled into gpudeploy.
# Needs the nvcc of CUDA 12.9, the last that targets Maxwell. The version is lowered for old drivers
# to accept; ptxas refuses the result if a kernel ever uses something newer.
set -eu
name=${1:-kernel}
if [ "$name" = tensor ]; then arch=75 version=6.5; else arch=50 version=6.0; fi
"${NVCC:-nvcc}" -Wno-deprecated-gpu-targets -ptx -arch="compute_$arch" -o /dev/stdout "$(dirname "$0")/$name.cu" |
  sed -e "s/^\.version .*/.version $version/" -e '/^[[:space:]]*\/\//d' -e '/^$/d'
