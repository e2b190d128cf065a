/* The vector vocabulary of the kernels, for one instruction set and one dtype.
 *
 * `element` is what an array holds, `real` what it is computed in, and `vec` is LANES reals.
 * Loads and stores take a lane count and touch no memory past it; a constant LANES folds to
 * the plain instruction. */
#ifndef FASTDIST_SIMD_H
#define FASTDIST_SIMD_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define FD_INLINE static inline __attribute__((always_inline))

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(FD_FLOAT64)
typedef double real;
typedef int64_t lane_bits;
#define FD_X86_SUFFIX(name) name##_pd
#define FD_NEON(name) name##_f64
#else
typedef float real;
typedef int32_t lane_bits;
#define FD_X86_SUFFIX(name) name##_ps
#define FD_NEON(name) name##_f32
#endif

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#define FD_X86(name) FD_X86_SUFFIX(_mm512_##name)
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#define FD_X86(name) FD_X86_SUFFIX(_mm256_##name)
#elif defined(__x86_64__)
#define VECTOR_BYTES 16
#define FD_X86(name) FD_X86_SUFFIX(_mm_##name)
#else
#define VECTOR_BYTES 16
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
enum { REGISTERS = 32 };
#else
enum { REGISTERS = 16 };
#endif

enum { LANES = VECTOR_BYTES / sizeof(real) };
/* Sums are ordered as for the widest vector, which PARTS of ours make up, so that the width changes no bit. */
enum { WIDEST = 64 / sizeof(real), PARTS = 64 / VECTOR_BYTES };
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
/* For loads and stores at any element. With memcpy, GCC would pass them through the stack. */
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));
typedef lane_bits bits __attribute__((vector_size(VECTOR_BYTES)));

/* Subtracting zero keeps the sign of -0.0, which adding it would lose. */
FD_INLINE vec splat(real value) { return value - (vec){0}; }

FD_INLINE bits first_lanes(ptrdiff_t n) {
    static const lane_bits index[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    bits lanes;
    memcpy(&lanes, index, sizeof lanes);
    return (bits)(lanes < (lane_bits)n);
}

FD_INLINE vec blend(bits choice, vec yes, vec no) {
    return (vec)((choice & (bits)yes) | (~choice & (bits)no));
}

FD_INLINE vec keep_first(vec v, ptrdiff_t n) { return n == LANES ? v : (vec)(first_lanes(n) & (bits)v); }

FD_INLINE vec keep_last(vec v, ptrdiff_t n) { return (vec)(~first_lanes(LANES - n) & (bits)v); }

/* Zero where `gate` is zero or less. A NaN gate passes, so that ReLU hides no fault. */
FD_INLINE vec keep_positive(vec v, vec gate) {
#if defined(__AVX512F__) && !defined(FD_FLOAT64)
    return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(gate, splat(0), _CMP_NLE_UQ), v);
#else
    return (vec)(~(bits)(gate <= 0) & (bits)v);
#endif
}

/* Zero where the mask's byte is zero, whatever `v` holds there. */
FD_INLINE vec keep_masked(vec v, const uint8_t *mask, ptrdiff_t n) {
#if defined(__AVX512F__)
    __m128i flags = _mm_maskz_loadu_epi8((1u << n) - 1, mask);
    return FD_X86(maskz_mov)(_mm_test_epi8_mask(flags, flags), v);
#else
    uint8_t __attribute__((vector_size(LANES))) flags = {0};
    memcpy(&flags, mask, n);
    return (vec)((bits)(__builtin_convertvector(flags, bits) != 0) & (bits)v);
#endif
}

FD_INLINE vec if_equal(vec a, vec b, vec yes, vec no) { return blend((bits)(a == b), yes, no); }

/* NaN counts as greater than everything. */
FD_INLINE vec if_greater(vec a, vec b, vec yes, vec no) {
    return blend((bits)(a > b) | (bits)(a != a), yes, no);
}

/* A moment whose gradient stays zero decays into the subnormals and sticks there, where every
 * multiplication takes a hundred cycles. */
FD_INLINE vec without_subnormals(vec v) {
    return (vec)((bits)(((bits)v & (bits)splat(__builtin_inf())) != 0) & (bits)v);
}

FD_INLINE vec multiply_add(vec a, vec b, vec c) {
#if defined(__AVX2__)
    return FD_X86(fmadd)(a, b, c);
#elif defined(__aarch64__)
    return FD_NEON(vfmaq)(c, a, b);
#else
    return a * b + c;
#endif
}

FD_INLINE vec square_root(vec v) {
#if defined(__x86_64__)
    return FD_X86(sqrt)(v);
#elif defined(__aarch64__)
    return FD_NEON(vsqrtq)(v);
#else
    for (int i = 0; i < LANES; i++) v[i] = __builtin_sqrt(v[i]);
    return v;
#endif
}

/* The upper half is added to the lower, again and again, so that a narrower vector ends the same way. */
FD_INLINE real sum_lanes(vec v) {
    real __attribute__((vector_size(16))) parts[VECTOR_BYTES / 16];
    memcpy(parts, &v, sizeof v);
    for (int half = VECTOR_BYTES / 32; half > 0; half /= 2)
        for (int i = 0; i < half; i++) parts[i] += parts[i + half];
#if defined(FD_FLOAT64)
    return parts[0][0] + parts[0][1];
#else
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
#endif
}

FD_INLINE vec load_real(const real *p, ptrdiff_t n) {
    if (n == LANES) return *(const unaligned_vec *)p;
#if defined(__AVX512F__)
    return FD_X86(maskz_loadu)((1u << n) - 1, p);
#elif defined(__AVX2__)
    return FD_X86(maskload)(p, (__m256i)first_lanes(n));
#else
    vec v = {0};
    for (int i = 0; i < LANES - 1; i++)
        if (i < n) v[i] = p[i];
    return v;
#endif
}

FD_INLINE void store_real(real *p, vec v, ptrdiff_t n) {
    if (n == LANES) {
        *(unaligned_vec *)p = v;
        return;
    }
#if defined(__AVX512F__)
    FD_X86(mask_storeu)(p, (1u << n) - 1, v);
#elif defined(__AVX2__)
    FD_X86(maskstore)(p, (__m256i)first_lanes(n), v);
#else
    for (int i = 0; i < LANES - 1; i++)
        if (i < n) p[i] = v[i];
#endif
}

#if defined(FD_FLOAT16) || defined(FD_BFLOAT16)
#include "half.h"
#else
typedef real element;
#define load load_real
#define store store_real

/* A store that bypasses the caches. `p` is aligned to a whole vector of elements. */
FD_INLINE void stream(element *p, vec v) {
#if defined(__x86_64__)
    FD_X86(stream)(p, v);
#else
    store(p, v, LANES);
#endif
}
#endif

enum { LINE = 64 / sizeof(element) }; /* elements in a cache line */

/* Streamed stores are weakly ordered even on x86. */
FD_INLINE void finish_streams(void) {
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

/* Zen 4 follows long runs by itself, and loses a fifth of its speed if it is told about them as well.
 * Zen 5 gains as much. Older compilers know neither by name, so this asks for the family, which is slow. */
static inline int follows_long_runs(void) {
#if defined(__AVX512F__)
    unsigned version = 0, b, c, d;
    __get_cpuid(1, &version, &b, &c, &d);
    return __builtin_cpu_is("amd") && (version >> 8 & 0xf) + (version >> 20 & 0xff) == 0x19;
#else
    return 0;
#endif
}

enum { PREFETCH_BYTES = VECTOR_BYTES == 64 ? 2048 : 1024 };

/* The address may lie past the array, so it is formed as an integer. */
FD_INLINE void prefetch(const void *p, ptrdiff_t bytes_ahead) {
    __builtin_prefetch((const void *)((uintptr_t)p + bytes_ahead));
}

/* Only as far as the L2 cache. */
FD_INLINE void prefetch_far(const void *p) { __builtin_prefetch(p, 0, 2); }

#endif
