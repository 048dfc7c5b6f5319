// The memory that the ranks of one machine share, and the barrier at which they meet.
#pragma once

#include "kernels.h"

namespace k3 {

// Takes one rank through the rounds of one call. In a round, each rank fills its outbox and meets
// the others. It may then read what they all posted, until it next meets them.
//
// Each rank has two boxes and uses them in turn, so one barrier a round is enough: a box is filled
// again only after a later meeting, which no rank reaches while it still reads that box.
class Meeting {
 public:
  // Every rank must give the same `subject`, which says what is exchanged.
  Meeting(const Group& group, Index subject);

  Index box_bytes() const;
  Byte* outbox() const;
  const Byte* posted(Index rank) const;

  // Waits for every rank. If one has died, left or fallen out of step, this throws
  // std::runtime_error, and the group cannot be used again.
  void meet();

 private:
  Byte* box(Index rank, std::uint32_t round) const;
  void wait() const;
  void check_others(double waited) const;

  const Group& group_;
  Index subject_;
  std::uint32_t round_;
};

}  // namespace k3
