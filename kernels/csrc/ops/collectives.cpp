// Adds up or gathers the ranks' tensors through shared memory. A tensor passes in pieces that each
// fill one box, so the memory does not grow with it.
#include "meeting.h"
#include "ops/ops.h"
#include "ops/parallel.h"

namespace k3::K3_ISA {
namespace {

// From this size, each rank adds up only a part of a piece, and a second round passes the parts
// on. A rank then reads the piece twice, and not once for every rank.
constexpr Index kTwoRoundBytes = 256 * 1024;

constexpr Index item_bytes(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

Index subject(const ExchangeArgs& args, bool gathers) {
  const Index shape = args.out.shape[0] << 32 ^ args.out.shape[1];
  return shape << 2 | (args.out.dtype == Dtype::kFloat32) << 1 | gathers;
}

// The part of `whole` that one of several ranks takes, as `GroupRank.of` gives it.
constexpr Range share(Range whole, Index rank, Index ranks) {
  const Index part = ceil_div(whole.size, ranks), start = min(rank * part, whole.size);
  return {whole.start + start, min(part, whole.size - start)};
}

// Calls body(row, column, index, count) for each run of `elements` that stays within a row, where
// `index` counts through a matrix of this width, row by row.
template <class Body>
void parallel_runs(Range elements, Index width, int threads, Body body) {
  threads = threads_for(elements.size, threads);
  const Partition parts(elements.size, kCacheLine, 65536, threads);
  parallel_for(parts.size(), threads, [&](Index part, int) {
    const Index end = elements.start + parts[part].end();
    for (Index index = elements.start + parts[part].start; index < end;) {
      const Index column = index % width, count = min(width - column, end - index);
      body(index / width, column, index, count);
      index += count;
    }
  });
}

// Posts a piece of x, as if its rows were `width` long. They may be shorter.
void post(Meeting& meeting, const Tensor& x, Index width, Range piece, int threads) {
  const Index item = item_bytes(x.dtype);
  Byte* box = meeting.outbox();
  parallel_runs(piece, width, threads, [&](Index row, Index column, Index index, Index count) {
    if ((count = min(count, x.shape[1] - column)) <= 0) return;
    __builtin_memcpy(box + (index - piece.start) * item, x.at(row) + column * item, count * item);
  });
  meeting.meet();
}

// Adds in rank order and in fp32, and rounds once.
template <class T>
void add_posted(T* out, const Meeting& meeting, Index ranks, Index offset, Index count) {
  const T* first = reinterpret_cast<const T*>(meeting.posted(0)) + offset;
  const Index stride = (meeting.posted(1) - meeting.posted(0)) / sizeof(T);
  for_each_vector(count, [&](Index i, Index n) K3_INLINE_LAMBDA {
    Vec total = load(first + i, n);
    for (Index rank = 1; rank < ranks; ++rank) total += load(first + rank * stride + i, n);
    store(out + i, total, n);
  });
}

template <class T>
void reduce_piece(const ExchangeArgs& args, Meeting& meeting, Range piece, int threads) {
  const Index ranks = args.group.ranks(), width = args.out.shape[1];
  const Range all = {0, piece.size};
  T* out = args.out.at<T>() + piece.start;
  post(meeting, args.x, width, piece, threads);

  const auto add = [&](T* target, Range range) {
    parallel_runs(range, piece.size, threads, [&](Index, Index, Index index, Index count) {
      add_posted(target + index, meeting, ranks, index, count);
    });
  };
  if (ranks == 2 || piece.size * Index(sizeof(T)) < kTwoRoundBytes) return add(out, all);

  add(reinterpret_cast<T*>(meeting.outbox()), share(all, args.group.rank, ranks));
  meeting.meet();
  const Index part = share(all, 0, ranks).size;
  parallel_runs(all, part, threads, [&](Index rank, Index, Index index, Index count) {
    __builtin_memcpy(out + index, meeting.posted(rank) + index * sizeof(T), count * sizeof(T));
  });
}

template <class Body>
void for_each_piece(const Meeting& meeting, Dtype dtype, Index elements, Body body) {
  const Index most = meeting.box_bytes() / item_bytes(dtype);
  for (Index start = 0; start < elements; start += most) {
    body(Range{start, min(most, elements - start)});
  }
}

}  // namespace

void all_reduce(const ExchangeArgs& args, int threads) {
  const Tensor& out = args.out;
  Meeting meeting(args.group, subject(args, false));
  for_each_piece(meeting, out.dtype, out.shape[0] * out.shape[1], [&](Range piece) {
    with_type(out.dtype,
              [&](auto type) { reduce_piece<decltype(type)>(args, meeting, piece, threads); });
  });
}

void gather_columns(const ExchangeArgs& args, int threads) {
  const Tensor& out = args.out;
  const Index ranks = args.group.ranks(), item = item_bytes(out.dtype);
  const Index columns = out.shape[1], width = ceil_div(columns, ranks);
  Meeting meeting(args.group, subject(args, true));
  for_each_piece(meeting, out.dtype, out.shape[0] * width, [&](Range piece) {
    post(meeting, args.x, width, piece, threads);
    parallel_runs(piece, width, threads, [&](Index row, Index column, Index index, Index count) {
      for (Index rank = 0, to = column; to < columns; ++rank, to += width) {
        const Byte* source = meeting.posted(rank) + (index - piece.start) * item;
        __builtin_memcpy(out.at(row) + to * item, source, min(count, columns - to) * item);
      }
    });
  });
}

}  // namespace k3::K3_ISA
