/* float16 and bfloat16 elements for simd.h: widened to float32 on load, rounded to nearest even on store. */

typedef uint16_t element;
typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef uint16_t unaligned_halves __attribute__((vector_size(VECTOR_BYTES / 2), aligned(2)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));

FD_INLINE words to_words(halves h) {
#if defined(__AVX512F__)
    return (words)_mm512_cvtepu16_epi32((__m256i)h);
#elif defined(__AVX2__)
    return (words)_mm256_cvtepu16_epi32((__m128i)h);
#else
    return __builtin_convertvector(h, words);
#endif
}

/* Every word is under 2^16. */
FD_INLINE halves to_halves(words w) {
#if defined(__AVX512F__)
    return (halves)_mm512_cvtepi32_epi16((__m512i)w);
#elif defined(__AVX2__)
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)w), _mm256_extracti128_si256((__m256i)w, 1));
#else
    return __builtin_convertvector(w, halves);
#endif
}

FD_INLINE words choose(bits choice, words yes, words no) { return (words)blend(choice, (vec)yes, (vec)no); }

#if defined(FD_BFLOAT16)

FD_INLINE vec widen(halves h) { return (vec)(to_words(h) << 16); }

FD_INLINE halves narrow(vec v) {
    words w = (words)v;
    words rounded = w + 0x7fff + ((w >> 16) & 1);
    /* Rounding could carry a NaN's payload into its sign and leave a zero. */
    return to_halves(choose((bits)(v != v), w | 0x400000, rounded) >> 16);
}

#elif defined(__AVX512F__)

FD_INLINE vec widen(halves h) { return _mm512_cvtph_ps((__m256i)h); }
FD_INLINE halves narrow(vec v) { return (halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

#elif defined(__AVX2__)

FD_INLINE vec widen(halves h) { return _mm256_cvtph_ps((__m128i)h); }
FD_INLINE halves narrow(vec v) { return (halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

#elif defined(__aarch64__)

FD_INLINE vec widen(halves h) { return vcvt_f32_f16((float16x4_t)h); }
FD_INLINE halves narrow(vec v) { return (halves)vcvt_f16_f32(v); }

#else

enum { REBIAS = (127 - 15) << 23 };

FD_INLINE vec widen(halves h) {
    words w = to_words(h), size = w & 0x7fff;
    words subnormal = (words)(__builtin_convertvector((bits)size, vec) * 0x1p-24f);
    words wide = choose((bits)size < 0x400, subnormal, (size << 13) + REBIAS);
    wide |= (words)((bits)size >= 0x7c00) & 0x7f800000;
    return (vec)(wide | (w & 0x8000) << 16);
}

FD_INLINE halves narrow(vec v) {
    words w = (words)v, size = w & 0x7fffffff;
    /* float32's spacing at 0.5 is 2^-24, that of float16's subnormals, so the addition rounds for us. */
    words subnormal = (words)((vec)size + 0.5f) - (words)splat(0.5f);
    words normal = (size - REBIAS + 0xfff + ((size >> 13) & 1)) >> 13;
    words beyond = 0x7c00 | ((words)(v != v) & 0x200);
    words h = choose((vec)size < 0x1p-14f, subnormal, choose((vec)size < 0x1p16f, normal, beyond));
    return to_halves(h | ((w >> 16) & 0x8000));
}

#endif

FD_INLINE vec load(const element *p, ptrdiff_t n) {
    if (n == LANES) return widen(*(const unaligned_halves *)p);
#if defined(__AVX512F__)
    return widen((halves)_mm256_maskz_loadu_epi16((1u << n) - 1, p));
#else
    halves h = {0};
    memcpy(&h, p, n * sizeof *p);
    return widen(h);
#endif
}

FD_INLINE void store(element *p, vec v, ptrdiff_t n) {
    halves h = narrow(v);
    if (n == LANES) {
        *(unaligned_halves *)p = h;
        return;
    }
#if defined(__AVX512F__)
    _mm256_mask_storeu_epi16(p, (1u << n) - 1, (__m256i)h);
#else
    memcpy(p, &h, n * sizeof *p);
#endif
}

FD_INLINE void stream(element *p, vec v) {
#if defined(__AVX512F__)
    _mm256_stream_si256((__m256i *)p, (__m256i)narrow(v));
#elif defined(__AVX2__)
    _mm_stream_si128((__m128i *)p, (__m128i)narrow(v));
#else
    store(p, v, LANES);
#endif
}
