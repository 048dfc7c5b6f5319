// Tells a layer's pager which experts a step has picked, or will probably pick.
#include "ops/ops.h"
#include "simd/vec.h"

namespace k3::K3_ISA {

void read_ahead(const ReadAheadArgs& args, int) { paging::begin(args.pager, args.ids); }

void guess(const GuessArgs& args, int threads) {
  if (!paging::wants_guess(args.pager)) return;
  for (Index token = 0; token < args.x.shape[0]; ++token) {
    float* row = args.rescaled.at<float>(token);
    read_row(row, args.x.at(token), args.x.dtype, args.x.shape[1]);
    for (Index i = 0; i < args.x.shape[1]; ++i) row[i] *= args.rescale.at<float>()[i];
  }
  LinearArgs product = {};
  product.out = args.routing.logits;
  product.x = args.rescaled;
  product.weight = {args.router.data, args.router.stride[0]};
  product.weight.encoding = encoding_of(args.router.dtype);
  linear(product, threads);
  route(args.routing, threads);
  paging::guess(args.pager, args.routing.ids, args.first);
}

}  // namespace k3::K3_ISA
