#include "validate.h"

#include <stdexcept>
#include <string>

namespace k3 {
namespace {

void require_within(const char* what, Index row, Index value, Index least, Index most) {
  if (value < least || value > most) {
    using std::to_string;
    throw std::invalid_argument("the " + std::string(what) + " of sequence " + to_string(row) +
                                " is " + to_string(value) + ", but must be from " +
                                to_string(least) + " to " + to_string(most));
  }
}

void validate_spans(const Sequences& sequences, Index tokens) {
  for (Index row = 0; row < sequences.size(); ++row) {
    const Index start = sequences.query_start.int32(row);
    require_within("start", row, start, 0, tokens);
    require_within("end", row, sequences.query_start.int32(row + 1), start, tokens);
    if (const Index length = sequences.lengths.int32(row); length != 0) {
      require_within("length", row, length, sequences[row].count, INT32_MAX);
    }
  }
}

}  // namespace

void validate(const KdaArgs& args) {
  validate_spans(args.sequences, args.q.shape[0]);
  const Index last_slot = args.state.shape[0] - 1;
  for (Index row = 0; row < args.sequences.size(); ++row) {
    const Index count = args.sequences[row].count;
    if (count == 0 || args.slots.int32(row) < 0) continue;
    require_within("slot", row, args.slots.int32(row), 0, last_slot);
    if (args.snapshot_after.data && args.snapshot_after.int32(row) > 0) {
      require_within("snapshot position", row, args.snapshot_after.int32(row), 1, count);
      require_within("snapshot slot", row, args.snapshot_slots.int32(row), 0, last_slot);
    }
  }
}

void validate(const MlaArgs& args) {
  validate_spans(args.sequences, args.query.shape[0]);
  const Index page_size = args.pages.shape[1];
  for (Index row = 0; row < args.sequences.size(); ++row) {
    const Span span = args.sequences[row];
    if (span.count == 0) continue;
    const Index length = span.past + span.count;
    require_within("length", row, length, 1, args.page_table.shape[1] * page_size);
    for (Index entry = 0; entry * page_size < length; ++entry) {
      require_within("page", row, args.page_table.int32(row, entry), 0, args.pages.shape[0] - 1);
    }
  }
}

}  // namespace k3
