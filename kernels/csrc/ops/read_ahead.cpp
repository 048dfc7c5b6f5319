// Tells a layer's pager which experts a step has picked, or will probably pick.
#include "ops/ops.h"

namespace k3::K3_ISA {

void read_ahead(const ReadAheadArgs& args, int) { paging::begin(args.pager, args.ids); }

void guess(const GuessArgs& args, int threads) {
  if (!paging::wants_guess(args.pager)) return;
  LinearArgs product = {};
  product.out = args.routing.logits;
  product.x = args.x;
  product.weight = {args.router.data, args.router.stride[0]};
  product.weight.encoding = encoding_of(args.router.dtype);
  linear(product, threads);
  route(args.routing, threads);
  paging::guess(args.pager, args.routing.ids, args.first);
}

}  // namespace k3::K3_ISA
