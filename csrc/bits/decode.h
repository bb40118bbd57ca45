// Working out what a damaged block held. This is rare, so it runs on the CPU for every device.
#pragma once

#include "error_correction.h"

namespace rck {

// Put the block's original bytes in `data`, which holds kBlock. False if no bytes that its checksum accepts were found.
bool restore(const Block& block, uint8_t* data);

}  // namespace rck
