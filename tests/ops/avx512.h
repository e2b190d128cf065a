/* The AVX-512 intrinsics of simd.h and half.h, lane by lane. .ci/avx512 puts this before the AVX2 modules,
 * which then take AVX-512's paths and sizes. An intrinsic that is missing here fails to compile. */
#if defined(__AVX2__)

#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>

#define __AVX512F__ 1
__attribute__((used)) static const char emulation_mark[] = "emulated AVX-512";

/* Not inlined, which keeps the build short. */
#define EMULATED static __attribute__((noinline, unused))
#define EACH(lanes) for (int i = 0; i < (lanes); i++)
#define EACH_OF(mask, lanes) EACH(lanes) if ((mask) >> i & 1)

#define EMULATE_MASKED_MOVES(suffix, vector, scalar, lanes)                              \
    EMULATED vector emulated_maskz_loadu_##suffix(unsigned mask, const void *p) {        \
        vector v = {0};                                                                  \
        EACH_OF(mask, lanes) v[i] = ((const scalar *)p)[i];                              \
        return v;                                                                        \
    }                                                                                    \
    EMULATED void emulated_mask_storeu_##suffix(void *p, unsigned mask, vector v) {      \
        EACH_OF(mask, lanes) ((scalar *)p)[i] = v[i];                                    \
    }

#define EMULATE_FLOATS(suffix, vector, scalar, lanes, fma, sqrt)                         \
    EMULATE_MASKED_MOVES(suffix, vector, scalar, lanes)                                  \
    EMULATED vector emulated_maskz_mov_##suffix(unsigned mask, vector v) {               \
        vector kept = {0};                                                               \
        EACH_OF(mask, lanes) kept[i] = v[i];                                             \
        return kept;                                                                     \
    }                                                                                    \
    EMULATED vector emulated_fmadd_##suffix(vector a, vector b, vector c) {              \
        EACH(lanes) c[i] = fma(a[i], b[i], c[i]);                                        \
        return c;                                                                        \
    }                                                                                    \
    EMULATED vector emulated_sqrt_##suffix(vector v) {                                   \
        EACH(lanes) v[i] = sqrt(v[i]);                                                   \
        return v;                                                                        \
    }                                                                                    \
    EMULATED void emulated_stream_##suffix(scalar *p, vector v) {                        \
        if ((uintptr_t)p % 64) abort(); /* as the hardware faults */                     \
        EACH(lanes) p[i] = v[i];                                                         \
    }

EMULATE_FLOATS(ps, __m512, float, 16, __builtin_fmaf, __builtin_sqrtf)
EMULATE_FLOATS(pd, __m512d, double, 8, __builtin_fma, __builtin_sqrt)
EMULATE_MASKED_MOVES(epi8, __v16qu, uint8_t, 16)
EMULATE_MASKED_MOVES(epi16, __v16hu, uint16_t, 16)

EMULATED unsigned emulated_not_less_or_equal(__m512 a, __m512 b) {
    unsigned mask = 0;
    EACH(16) mask |= (unsigned)!(a[i] <= b[i]) << i;
    return mask;
}

EMULATED __m512 emulated_cvtph_ps(__m256i h) {
    __m512 v;
    EACH(16) v[i] = _cvtsh_ss(((__v16hu)h)[i]);
    return v;
}

EMULATED __m256i emulated_cvtps_ph(__m512 v) {
    __v16hu h;
    EACH(16) h[i] = _cvtss_sh(v[i], _MM_FROUND_TO_NEAREST_INT);
    return (__m256i)h;
}

#undef _mm512_cmp_ps_mask
#undef _mm512_cvtps_ph
#define _mm512_cmp_ps_mask(a, b, how) ((how) == _CMP_NLE_UQ ? emulated_not_less_or_equal(a, b) : (abort(), 0))
#define _mm512_cvtps_ph(v, how) emulated_cvtps_ph((how) == _MM_FROUND_TO_NEAREST_INT ? (v) : (abort(), (v)))
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtepu16_epi32(h) __builtin_convertvector((__v16hu)(h), __v16su)
#define _mm512_cvtepi32_epi16(w) __builtin_convertvector((__v16su)(w), __v16hu)
#define _mm_test_epi8_mask(a, b) _mm_movemask_epi8((__m128i)((__v16qu)((a) & (b)) != 0))
#define _mm_maskz_loadu_epi8 (__m128i) emulated_maskz_loadu_epi8
#define _mm256_maskz_loadu_epi16 emulated_maskz_loadu_epi16
#define _mm256_mask_storeu_epi16(p, mask, h) emulated_mask_storeu_epi16(p, mask, (__v16hu)(h))
#define _mm512_maskz_loadu_ps emulated_maskz_loadu_ps
#define _mm512_maskz_loadu_pd emulated_maskz_loadu_pd
#define _mm512_mask_storeu_ps emulated_mask_storeu_ps
#define _mm512_mask_storeu_pd emulated_mask_storeu_pd
#define _mm512_maskz_mov_ps emulated_maskz_mov_ps
#define _mm512_maskz_mov_pd emulated_maskz_mov_pd
#define _mm512_fmadd_ps emulated_fmadd_ps
#define _mm512_fmadd_pd emulated_fmadd_pd
#define _mm512_sqrt_ps emulated_sqrt_ps
#define _mm512_sqrt_pd emulated_sqrt_pd
#define _mm512_stream_ps emulated_stream_ps
#define _mm512_stream_pd emulated_stream_pd

#endif
