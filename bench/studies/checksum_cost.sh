#!/usr/bin/env bash
# Times one DINOv2-S block with and without its checksums, in turn. Usage: checksum_cost.sh [compiler flags]
set -euo pipefail
cd "$(dirname "$0")/../.."
build_directory=$(mktemp -d)
trap 'rm -rf "$build_directory"' EXIT
compile=(g++ -O3 -std=c++17 -fno-math-errno -Icsrc "${@:--march=haswell}")
for kernel in linear attention; do
  # The namespaces of two instruction sets keep the two builds apart.
  "${compile[@]}" -DRCK_ISA=avx2 -c csrc/int8/$kernel.simd.cpp -o "$build_directory/$kernel.checked.o"
  "${compile[@]}" -DRCK_ISA=baseline -DRCK_CHECKSUMS=false -c csrc/int8/$kernel.simd.cpp -o "$build_directory/$kernel.o"
done
"${compile[@]}" bench/studies/checksum_cost.cpp csrc/workspace.cpp "$build_directory"/*.o -o "$build_directory/study"
"$build_directory/study"
