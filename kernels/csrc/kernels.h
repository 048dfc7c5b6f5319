// Defines the arguments of each op, in the order in which its `cpu.py` passes them. Every field is
// a multiple of eight bytes wide, so Python packs them with no padding. The ops are specified in
// the Python packages of the same names.
#pragma once

#include "matrix.h"
#include "paging/pager.h"
#include "tensor.h"

namespace k3 {

struct LinearArgs {
  Tensor out, x;
  Matrix weight;
  Index invariant;
};

struct Projection {
  Tensor out;
  Matrix weight;
};

constexpr Index kMostProjections = 6;

struct LinearsArgs {
  Tensor x;
  Index invariant, count;
  Projection projections[kMostProjections];
};

struct QuantizeInt4Args {
  Tensor values, grids, scales, weight;
};

struct QuantizeArgs {
  Tensor values, scales, weight;
};

// out is bf16, and x is fp8.
struct WidenArgs {
  Tensor out, x;
};

// out = a + b. Each is bf16 or fp32, and a term that is left out adds nothing.
struct AddArgs {
  Tensor out, a, b;
};

// out = ids - first, in int32. That renumbers the experts for a rank that holds only some.
struct RenumberArgs {
  Tensor out, ids;
  Index first;
};

struct NormArgs {
  Tensor out, x, weight;
  double eps;
};

struct Caps {
  double gate, up;  // 0 for none
};

struct ActivationArgs {
  Tensor out, gate, up;
  Caps caps;
};

struct AttnResArgs {
  Tensor out, running_sum, bank, delta, norm_weight;
  Tensor queries;   // this site's, then one for each summary in `ahead`
  Tensor prepared;  // fp32 [T, D + 2]: this site's summary of the bank, if an earlier site made it
  Tensor ahead;     // fp32 [T, sites, D + 2]: takes the summaries for the sites that follow
  Index banked, appends;
  double eps;
};

struct RouteArgs {
  Tensor ids, weights, logits, bias;
  Index groups, top_groups, renormalize;
  double scale;
};

struct ExpertsArgs {
  Tensor totals;  // fp32, and added to
  Tensor x, ids, weights;
  Tensor addresses;      // int64 [experts, gate | up | down, the fields of a Matrix]
  paging::Pager* pager;  // if the experts are mapped from files
  Index inner, invariant;
  Caps caps;
};

struct ReadAheadArgs {
  Tensor ids;
  paging::Pager* pager;
};

// Routes (x * rescale) @ router^T, if the pager wants a guess.
struct GuessArgs {
  Tensor x, rescale, router;
  Tensor rescaled;    // fp32 working space
  RouteArgs routing;  // whose ids, weights and logits are working space too
  paging::Pager* pager;
  Index first;  // the id of the pager's first expert
};

// One sequence's new tokens. Padding has none.
struct Span {
  Index start, count, past;
};

struct Sequences {
  Tensor query_start, lengths;

  K3_INLINE Index size() const { return lengths.shape[0]; }

  K3_INLINE Span operator[](Index row) const {
    const Index start = query_start.int32(row), length = lengths.int32(row);
    const Index count = length > 0 ? query_start.int32(row + 1) - start : 0;
    return {start, count, length - count};
  }
};

struct KdaArgs {
  Tensor out, q, k, v, decay, beta, gate;
  Tensor conv, a_log, dt_bias, norm_weight;
  Tensor history, state, slots, snapshot_after, snapshot_slots, tentative;
  Sequences sequences;
  Index bounded;
  double lower_bound, eps, qk_eps;
};

struct MlaArgs {
  Tensor out, query, latent, kv_b, gate, pages, page_table;
  Sequences sequences;
};

// One rank's end of the memory that it shares with the others. See meeting.h.
struct Group {
  Tensor memory;  // uint8, with a row for each rank
  Index file, rank;
  double spin_seconds, patience_seconds;

  K3_INLINE Index ranks() const { return memory.shape[0]; }
};

struct ExchangeArgs {
  Tensor out, x;
  Group group;
};

// out[i] is the sum of row i of x. Both are fp32.
struct ReadLimitArgs {
  Tensor out, x;
};

// Each element of out takes `count` multiply-adds, rounded down to whole tiles. With a factor of 1,
// it says how many were done.
struct FmaLimitArgs {
  Tensor out;
  Index count;
  double factor;
  Index paired;  // as products of bf16 values are done, which may be in pairs
};

// The ops, as compiled for one instruction set.
struct Kernels {
  const char* name;
  void (*linear)(const LinearArgs&, int threads);
  void (*linears)(const LinearsArgs&, int threads);
  void (*quantize)(const QuantizeArgs&, int threads);
  void (*quantize_int4)(const QuantizeInt4Args&, int threads);
  void (*widen)(const WidenArgs&, int threads);
  void (*add)(const AddArgs&, int threads);
  void (*renumber)(const RenumberArgs&, int threads);
  void (*rms_norm)(const NormArgs&, int threads);
  void (*activate)(const ActivationArgs&, int threads);
  void (*attn_res)(const AttnResArgs&, int threads);
  void (*route)(const RouteArgs&, int threads);
  void (*experts)(const ExpertsArgs&, int threads);
  void (*read_ahead)(const ReadAheadArgs&, int threads);
  void (*guess)(const GuessArgs&, int threads);
  void (*kda)(const KdaArgs&, int threads);
  void (*mla)(const MlaArgs&, int threads);
  void (*all_reduce)(const ExchangeArgs&, int threads);
  void (*gather_columns)(const ExchangeArgs&, int threads);
  void (*read_limit)(const ReadLimitArgs&, int threads);
  void (*fma_limit)(const FmaLimitArgs&, int threads);
};

}  // namespace k3
