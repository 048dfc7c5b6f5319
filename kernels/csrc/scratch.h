// Keeps working memory between calls, so that later calls take no page faults for it.
#pragma once

#include "tensor.h"

namespace k3 {

void* push_scratch(Index bytes);
void pop_scratch();

// An uninitialised array that starts on a cache line. Make it on the stack, and outside parallel
// regions, as it may throw std::bad_alloc.
template <class T>
class Scratch {
 public:
  K3_INLINE explicit Scratch(Index count)
      : data_(static_cast<T*>(push_scratch(count * sizeof(T)))) {}
  K3_INLINE ~Scratch() { pop_scratch(); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  K3_INLINE operator T*() const { return data_; }

 private:
  T* data_;
};

}  // namespace k3
