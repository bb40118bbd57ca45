#include "workspace.h"

#include <memory>
#include <new>
#include <vector>

namespace rck {
namespace {

constexpr std::align_val_t kLine{64};
constexpr std::size_t kMaxKept = 64 << 20;

struct Block {
  struct Free {
    void operator()(void* memory) const { ::operator delete(memory, kLine); }
  };
  std::unique_ptr<void, Free> memory;
  std::size_t bytes = 0;
};

}  // namespace

struct Workspace::Blocks : std::vector<Block> {};

// A workspace owns the blocks while it lives, so a call made from inside a callback gets others.
static thread_local std::unique_ptr<Workspace::Blocks> idle;

Workspace::Workspace() : blocks_(idle ? idle.release() : new Blocks) {}

Workspace::~Workspace() {
  std::size_t bytes = 0;
  for (const Block& block : *blocks_) bytes += block.bytes;
  idle.reset(blocks_);
  if (bytes > kMaxKept) idle.reset();
}

void* Workspace::take_bytes(std::size_t bytes) {
  if (taken_ == blocks_->size()) blocks_->emplace_back();
  Block& block = (*blocks_)[taken_++];
  if (block.bytes < bytes) {
    block = {};
    block.memory.reset(::operator new(bytes, kLine));
    block.bytes = bytes;
  }
  return block.memory.get();
}

}  // namespace rck
