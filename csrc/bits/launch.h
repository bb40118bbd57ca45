// Launching a kernel on a given device and stream.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace rck::gpu {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// Enough blocks of `threads` for `work` threads. The caller has made `device` current in torch, and restores its own.
template <typename Kernel, typename... Arguments>
void launch(Kernel kernel, int64_t work, int threads, int device, uintptr_t stream, Arguments... arguments) {
  if (work == 0) return;
  check(cudaSetDevice(device));
  kernel<<<(work + threads - 1) / threads, threads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(arguments...);
  check(cudaGetLastError());
}

inline void synchronize(uintptr_t stream) { check(cudaStreamSynchronize(reinterpret_cast<cudaStream_t>(stream))); }

struct PinnedBuffer {
  void* memory = nullptr;
  size_t bytes = 0;
  ~PinnedBuffer() { cudaFreeHost(memory); }
};

inline thread_local PinnedBuffer pinned_buffer;

// Host memory that kernels access directly. A thread has one such buffer, so wait for the stream before reusing it.
template <typename T>
T* reserve_pinned(size_t count, int device) {
  if (pinned_buffer.bytes < count * sizeof(T)) {
    check(cudaSetDevice(device));
    check(cudaFreeHost(std::exchange(pinned_buffer.memory, nullptr)));
    pinned_buffer.bytes = 0;
    check(cudaHostAlloc(&pinned_buffer.memory, 2 * count * sizeof(T), cudaHostAllocPortable | cudaHostAllocMapped));
    pinned_buffer.bytes = 2 * count * sizeof(T);
  }
  return static_cast<T*>(pinned_buffer.memory);
}

__device__ inline int64_t thread_number() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

}  // namespace rck::gpu
