// Scratch memory that a thread keeps between calls, since fresh pages cost as much as a matrix product over them.
#pragma once

#include <cstddef>

namespace rck {

class Workspace {
 public:
  Workspace();
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  // Uninitialised, aligned to a cache line, and valid for as long as the workspace.
  template <class T>
  T* take(std::size_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

  struct Blocks;

 private:
  void* take_bytes(std::size_t bytes);

  Blocks* blocks_;
  std::size_t taken_ = 0;
};

}  // namespace rck
