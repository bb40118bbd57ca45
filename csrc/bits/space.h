// From the number of a bit to its address in memory, for a sequence of strided tensors.
#pragma once

#include "common.h"

namespace rck {

// A view of the int64 table that rckernels/bits/space.py writes:
//   count | count + 1 first bits | count addresses | count positions of a layout in the table | layouts
// A layout is log2(bits an element), a number of dimensions, and each one's size and stride, innermost first.
// Address 0 marks a tensor on another device.
struct Space {
  const int64_t* table;

  RCK_SHARED int64_t count() const { return table[0]; }
  RCK_SHARED int64_t total() const { return table[1 + count()]; }
  RCK_SHARED int64_t owner(int64_t bit) const { return find_owner(table + 1, count(), bit); }

  // Bits from the tensor's first element to `bit`, in memory.
  RCK_SHARED uint64_t distance(int64_t tensor, int64_t bit) const {
    const int64_t* layout = table + table[2 + 2 * count() + tensor];
    const uint64_t local = bit - table[1 + tensor], shift = layout[0];
    const int64_t* dim = layout + 2;
    uint64_t index = local >> shift, element = 0;
    for (int64_t left = layout[1]; left > 1; --left, dim += 2) {
      element += index % dim[0] * dim[1];
      index /= dim[0];
    }
    return (element + index * dim[1]) << shift | (local & ((1 << shift) - 1));
  }

  // The byte that holds `bit`, or null. Within the byte it is bit `bit % 8`, since memory is little-endian.
  RCK_SHARED uint8_t* byte(int64_t bit) const { return byte(owner(bit), bit); }
  RCK_SHARED uint8_t* byte(int64_t tensor, int64_t bit) const {
    const int64_t address = table[2 + count() + tensor];
    return address ? reinterpret_cast<uint8_t*>(address) + distance(tensor, bit) / 8 : nullptr;
  }
};

}  // namespace rck
