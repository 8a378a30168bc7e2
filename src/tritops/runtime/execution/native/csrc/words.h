// Signatures, plans and kernel arguments are all flat arrays of 64-bit words.

#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

namespace {

using Word = int64_t;
using Words = std::vector<Word>;

struct Reader {
  const Word* next;
  Word word() { return *next++; }
  Words words() {
    Word length = word();
    next += length;
    return Words(next - length, next);
  }
};

template <class Float>
Word bits_of(Float value) {
  Word word = 0;
  std::memcpy(&word, &value, sizeof value);
  return word;
}

size_t hash_address(uint64_t address) { return address * 0x9E3779B97F4A7C15 >> 32; }

std::string_view bytes_of(const Words& words) {
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(Word)};
}

}  // namespace
