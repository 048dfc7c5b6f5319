// Keeps the score of a layer's guesses, and so decides which are worth reading.
#pragma once

#include "tensor.h"

namespace k3::paging {

// A right guess takes a read off the step's path. A wrong one may evict an expert that has to be
// read again. So guesses pay while more than half are right. The likelier ones are right more
// often, so each quarter of a list of guesses has its own score.
class GuessScores {
 public:
  static int quarter_of(Index rank, Index guesses) { return kQuarters * rank / guesses; }

  bool pays(int quarter) const { return right_[quarter] > kPayingShare; }

  void record(int quarter, bool is_right) {
    right_[quarter] += (is_right - right_[quarter]) / kMemory;
  }

  // While none pays, a few steps still guess and read nothing, to notice when that changes.
  bool takes_turn() {
    for (int quarter = 0; quarter < kQuarters; ++quarter) {
      if (pays(quarter)) return true;
    }
    return steps_off_++ % kStepsPerTrial == 0;
  }

 private:
  static constexpr int kQuarters = 4, kStepsPerTrial = 8;
  static constexpr float kPayingShare = 0.5f, kMemory = 16;

  // A running mean. Starting low, it takes seven right guesses in a row to pay.
  float right_[kQuarters] = {0.25f, 0.25f, 0.25f, 0.25f};
  Index steps_off_ = 0;
};

}  // namespace k3::paging
