// A plan, as plan.py flattens it.

#pragma once

#include <memory>
#include <numeric>

#include "launchers.h"
#include "table_pool.h"

namespace {

enum Slot : Word { CONSTANT, ADDRESS, TABLE, INT64, FLOAT32, FLOAT64, RANDOM };

struct Allocation { Word dtype, base, offset; Words shape, strides; };
struct Launch { Word variant, programs; Kernel* kernel; Words slots; };
enum ResultKind : Word { RESULT_REGISTER, RESULT_LIST, RESULT_INTEGER };
struct Result { Word kind; Words words; };

// Never written after its upload, and used on one stream only.
struct TableCopy {
  Words words;
  TablePool::Bin bin;
  Word address;
  ~TableCopy() { table_pool.give_back(bin, address); }
};
struct Table {
  Words data, slots, runs;
  std::vector<std::shared_ptr<TableCopy>> recent;

  Word run_words() const { return (std::accumulate(runs.begin(), runs.end(), Word(0)) + 1) / 2; }

  Words content(const Words& evaluated) const {
    Words words = data;
    words.resize(data.size() + run_words());
    auto* next = reinterpret_cast<char*>(words.data() + data.size());
    for (int32_t k = 0; k < Word(runs.size()); k++)
      for (Word n = runs[k]; n--; next += sizeof k) std::memcpy(next, &k, sizeof k);
    words.insert(words.end(), evaluated.begin(), evaluated.end());
    return words;
  }
};

struct Plan {
  Words signature;
  Word weight, counter, served, rewrites, random;
  std::vector<Allocation> allocations;
  std::vector<Table> tables;
  std::vector<Launch> launches;
  std::vector<Result> results;
  Words bumps;

  Plan(Reader in, Word length) : weight(64 + length), counter(in.word()), served(in.word()), rewrites(in.word()),
                                 random(in.word()) {
    for (Word n = in.word(); n--;) allocations.push_back({in.word(), in.word(), in.word(), in.words(), in.words()});
    for (Word n = in.word(); n--;) weight += tables.emplace_back(Table{in.words(), in.words(), in.words(), {}}).run_words();
    for (Word n = in.word(); n--;) launches.push_back({in.word(), in.word(), reinterpret_cast<Kernel*>(in.word()), in.words()});
    for (Word n = in.word(); n--;) results.push_back({in.word(), in.words()});
    bumps = in.words();
  }
};

}  // namespace
