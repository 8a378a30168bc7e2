// Device memory for tables.

#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "host.h"

namespace {

// PyTorch's allocator would put a cached table in whichever graph pool or MemPool is open, so tables have their own. A
// block is reused only on its stream, where a new upload follows the launches that read the last one.
struct TablePool {
  static constexpr size_t CHUNK = 2 << 20, LEAST = 256;
  struct Device { c10::DeviceType type; Word index; auto operator<=>(const Device&) const = default; };
  struct Bin { Device device; Word stream; size_t size; auto operator<=>(const Bin&) const = default; };
  struct Unused { Word address = 0; size_t size = 0; };

  std::mutex mutex;
  std::map<Bin, Words> freed;
  std::map<Device, Unused> unused;

  static Bin bin(Device device, void* stream, size_t size) { return {device, Word(stream), std::bit_ceil(std::max(size, LEAST))}; }

  Word take(Word op, const Bin& bin) {
    std::unique_lock lock(mutex);
    if (Words& blocks = freed[bin]; !blocks.empty()) {
      Word address = blocks.back();
      blocks.pop_back();
      return address;
    }
    Unused& rest = unused[bin.device];
    if (rest.size < bin.size) {
      size_t size = std::max(bin.size, CHUNK);
      lock.unlock();
      Word address = python->reserve(op, bin.device.index, size);
      if (size == bin.size) return address;
      lock.lock();
      rest = {address, size};
    }
    rest.size -= bin.size;
    return rest.address + rest.size;
  }

  void give_back(const Bin& bin, Word address) {
    std::lock_guard lock(mutex);
    freed[bin].push_back(address);
  }
};
TablePool& table_pool = *new TablePool;

}  // namespace
