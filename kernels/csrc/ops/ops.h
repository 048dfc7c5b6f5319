// Declares the ops that the `Kernels` table points to.
#pragma once

#include "kernels.h"

namespace k3::K3_ISA {

void linear(const LinearArgs& args, int threads);
void linears(const LinearsArgs& args, int threads);
void quantize(const QuantizeArgs& args, int threads);
void quantize_int4(const QuantizeInt4Args& args, int threads);
void widen(const WidenArgs& args, int threads);
void add(const AddArgs& args, int threads);
void renumber(const RenumberArgs& args, int threads);
void rms_norm(const NormArgs& args, int threads);
void activate(const ActivationArgs& args, int threads);
void attn_res(const AttnResArgs& args, int threads);
void route(const RouteArgs& args, int threads);
void experts(const ExpertsArgs& args, int threads);
void read_ahead(const ReadAheadArgs& args, int threads);
void guess(const GuessArgs& args, int threads);
void kda(const KdaArgs& args, int threads);
void mla(const MlaArgs& args, int threads);
void all_reduce(const ExchangeArgs& args, int threads);
void gather_columns(const ExchangeArgs& args, int threads);
void read_limit(const ReadLimitArgs& args, int threads);
void fma_limit(const FmaLimitArgs& args, int threads);

}  // namespace k3::K3_ISA
