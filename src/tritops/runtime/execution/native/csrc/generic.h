// Generic plans: finds the plan of a signature's family whose guards hold, and computes its sizes.
//
// sizes.py defines the instructions, and generic.py builds the tree and walks it in the same way.

#pragma once

#include <algorithm>
#include <bit>
#include <numeric>

#include "words.h"

namespace {

enum class Opcode : Word {
  INPUT, CONSTANT, GUARD, ADD, SUBTRACT, MULTIPLY, FLOOR_DIVIDE, MODULO, SHIFT_LEFT, BIT_LENGTH, GCD, MINIMUM, MAXIMUM,
  LESS, EQUAL, FLOAT32_RATIO, FLOAT64_RATIO
};

// As Python's integers do it. False if they would raise, or if the result does not fit.
inline bool compute(Opcode opcode, Word left, Word right, Word& result) {
  switch (opcode) {
    case Opcode::ADD: return !__builtin_add_overflow(left, right, &result);
    case Opcode::SUBTRACT: return !__builtin_sub_overflow(left, right, &result);
    case Opcode::MULTIPLY: return !__builtin_mul_overflow(left, right, &result);
    case Opcode::SHIFT_LEFT: return right >= 0 && right < 63 && !__builtin_mul_overflow(left, Word(1) << right, &result);
    case Opcode::BIT_LENGTH: result = std::bit_width(uint64_t(left < 0 ? -left : left)); return true;
    case Opcode::GCD: result = std::gcd(left, right); return true;
    case Opcode::MINIMUM: result = std::min(left, right); return true;
    case Opcode::MAXIMUM: result = std::max(left, right); return true;
    case Opcode::LESS: result = left < right; return true;
    case Opcode::EQUAL: result = left == right; return true;
    default: break;
  }
  if (!right) return false;
  if (opcode == Opcode::FLOAT32_RATIO || opcode == Opcode::FLOAT64_RATIO) {
    double ratio = double(left) / double(right);
    result = opcode == Opcode::FLOAT32_RATIO ? bits_of(float(ratio)) : bits_of(ratio);
    return true;
  }
  bool rounded_up = left % right && (left < 0) != (right < 0);
  result = opcode == Opcode::MODULO ? left % right + rounded_up * right : left / right - rounded_up;
  return true;
}

struct GenericPlan {
  Words instructions;  // Three words each: an opcode, left and right.
  Words plan;  // A flat plan, with zeros for the words that are computed.
  Words computed;  // Two words each: a position in `plan`, and the register that fills it.
  Words branches;  // Three words each: the position of a guard, another value for it, and the plan that then goes on.

  Word branch(Word position, Word value) const {
    for (size_t i = 0; i < branches.size(); i += 3)
      if (branches[i] == position && branches[i + 1] == value) return branches[i + 2];
    return -1;
  }
};

struct Family {
  Words key;  // A signature with zeros for its sizes.
  Words fixed;  // Two words each: a position in the signature, and the size that all the plans assume there.
  std::vector<GenericPlan> plans;
  Word weight;
  size_t registers = 0;

  Family(Reader in, Word length) : fixed(in.words()), weight(64 + length) {
    for (Word n = in.word(); n--;) {
      plans.push_back({in.words(), in.words(), in.words(), in.words()});
      registers = std::max(registers, plans.back().instructions.size() / 3);
    }
  }

  // Fills `flat` with the plan for a signature, unless none covers it.
  bool instantiate(const Word* signature, Words& values, Words& flat) const {
    for (size_t i = 0; i < fixed.size(); i += 2)
      if (signature[fixed[i]] != fixed[i + 1]) return false;
    if (values.size() < registers) values.resize(registers);
    const GenericPlan* plan = &plans[0];
    for (size_t at = 0; 3 * at < plan->instructions.size(); at++) {
      auto opcode = Opcode(plan->instructions[3 * at]);
      Word left = plan->instructions[3 * at + 1], right = plan->instructions[3 * at + 2], value = right;
      if (opcode == Opcode::INPUT) {
        value = signature[right];
      } else if (opcode == Opcode::GUARD && values[left] != right) {
        Word next = plan->branch(at, values[left]);
        if (next < 0) return false;
        plan = &plans[next];
      } else if (opcode > Opcode::GUARD && !compute(opcode, values[left], values[right], value)) {
        return false;
      }
      if (value == INT64_MIN) return false;
      values[at] = value;
    }
    flat = plan->plan;
    for (size_t i = 0; i < plan->computed.size(); i += 2) flat[plan->computed[i]] = values[plan->computed[i + 1]];
    return true;
  }
};

}  // namespace
