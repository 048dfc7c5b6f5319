// Every CPU with AVX512-BF16 has VNNI too.
#pragma once

#define K3_HAS_VNNI

#include "simd/bytes/avx512.h"
