// Exports the C interface, and lists the instruction sets that this CPU can run.
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>

#include "kernels.h"
#include "team.h"
#include "validate.h"

namespace k3 {

// clang-format off
namespace avx512bf16 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

namespace {

// Keep in step with `_ERRORS` in cpu_runtime.py.
enum Status { kOk, kBadArgument, kOutOfMemory, kStaleLibrary, kFailed };

thread_local std::string last_error;

Status fail(Status status, const char* message) {
  last_error = message;
  return status;
}

template <class Args>
Status run(void (*kernel)(const Args&, int), int threads, const void* packed, Index size) {
  Args args;
  if (size != sizeof args) {
    return fail(kStaleLibrary, "the library was built from other sources; reinstall k3-plugin");
  }
  std::memcpy(&args, packed, sizeof args);
  try {
    validate(args);
    kernel(args, threads);
  } catch (const std::invalid_argument& error) {
    return fail(kBadArgument, error.what());
  } catch (const std::bad_alloc&) {
    return fail(kOutOfMemory, "no memory is left for scratch space");
  } catch (const std::runtime_error& error) {
    return fail(kFailed, error.what());
  }
  return kOk;
}

}  // namespace

#define K3_EXPORT extern "C" __attribute__((visibility("default")))

// The instruction sets that this CPU can run, fastest first, and then null.
K3_EXPORT const Kernels* k3_instruction_set(int rank) {
  // bf16 dot products are known to beat fp32 ones only on AMD's cores.
#ifdef K3_HAS_AVX512BF16
  const bool pairs = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
                     __builtin_cpu_supports("avx512vnni");
  if (pairs && __builtin_cpu_is("amd") && rank-- == 0) return &avx512bf16::kKernels;
#endif
#ifdef K3_HAS_AVX512
  if (__builtin_cpu_supports("avx512bw") && rank-- == 0) return &avx512::kKernels;
#endif
#ifdef K3_HAS_AVX512BF16
  if (pairs && !__builtin_cpu_is("amd") && rank-- == 0) return &avx512bf16::kKernels;
#endif
#ifdef K3_HAS_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && rank-- == 0) {
    return &avx2::kKernels;
  }
#endif
#ifdef K3_HAS_PORTABLE
  if (rank == 0) return &portable::kKernels;
#endif
  return nullptr;
}

K3_EXPORT const char* k3_name(const Kernels* kernels) { return kernels->name; }

K3_EXPORT const char* k3_last_error() { return last_error.c_str(); }

K3_EXPORT bool k3_has_openmp() {
#ifdef _OPENMP
  return true;
#else
  return false;
#endif
}

// Every CPU with AMX has AVX512-BF16 too.
K3_EXPORT bool k3_has_bf16_products() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

K3_EXPORT Index k3_take_task_counts(Index* counts, Index capacity) {
  return take_task_counts(counts, capacity);
}

// A recorded call of an exported op. Keep in step with `_CALL` in cpu_runtime.py.
struct Call {
  int (*op)(const Kernels*, int threads, const void* args, Index size);
  const void* args;
  Index size;
};

// Makes the calls in order, up to the first that fails. Counts those that succeed.
K3_EXPORT int k3_play(const Kernels* kernels, int threads, const Call* calls, Index count,
                      Index* done) {
  int status = kOk;
  *done = 0;
  auto step = [&] {
    if (*done == count) return false;
    const Call& call = calls[*done];
    status = call.op(kernels, threads, call.args, call.size);
    *done += status == kOk;
    return status == kOk;
  };
  run_steps(threads, [](void* body) { return (*static_cast<decltype(step)*>(body))(); }, &step);
  return status;
}

#define K3_EXPORT_OP(op)                                                                     \
  K3_EXPORT int k3_##op(const Kernels* kernels, int threads, const void* args, Index size) { \
    return run(kernels->op, threads, args, size);                                            \
  }

K3_EXPORT_OP(linear)
K3_EXPORT_OP(linears)
K3_EXPORT_OP(quantize)
K3_EXPORT_OP(quantize_int4)
K3_EXPORT_OP(widen)
K3_EXPORT_OP(add)
K3_EXPORT_OP(renumber)
K3_EXPORT_OP(rms_norm)
K3_EXPORT_OP(activate)
K3_EXPORT_OP(attn_res)
K3_EXPORT_OP(route)
K3_EXPORT_OP(experts)
K3_EXPORT_OP(read_ahead)
K3_EXPORT_OP(guess)
K3_EXPORT_OP(kda)
K3_EXPORT_OP(mla)
K3_EXPORT_OP(all_reduce)
K3_EXPORT_OP(gather_columns)
K3_EXPORT_OP(read_limit)
K3_EXPORT_OP(fma_limit)

}  // namespace k3
