#pragma once

namespace k3 {

// Tells the CPU that this thread is spinning, so that the core's other thread may run faster.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace k3
