// Brings a layer's chosen experts from disk while the step computes. The step only hands over ids
// and waits: other threads look for the experts in memory, read them and advise on evicting them.
// Code under ops/ includes this, so it shows nothing of the standard library.
#pragma once

#include "tensor.h"

namespace k3::paging {

struct Pager;

// Starts on the experts that `ids` names, in order of id, unless it already has. Ids that are not
// the pager's are skipped.
void begin(Pager* pager, const Tensor& ids);

// Says whether `expert` may run together with those before it that have not run yet.
bool may_join(Pager* pager, Index expert);

// Waits until `expert` is in memory. All experts before it must have run.
void wait_for(Pager* pager, Index expert);

// All experts have run.
void finish(Pager* pager);

// Says whether a guess at the ids of the next `begin` is worth its arithmetic.
bool wants_guess(Pager* pager);

// Takes such a guess, with each token's likeliest expert first. Id `first` is the pager's 0.
void guess(Pager* pager, const Tensor& ids, Index first);

}  // namespace k3::paging
