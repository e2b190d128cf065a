/* A square of LANES vectors, transposed by the shuffles that every instruction set does quickly: those within
 * 16 bytes, and those that move whole pieces of 16 bytes. */
#ifndef FASTDIST_TRANSPOSE_H
#define FASTDIST_TRANSPOSE_H

#include "vector/simd.h"

enum { PIECE = 16 / sizeof(real), PIECES = VECTOR_BYTES / 16 };

/* Lane i is lane `index[i]` of `a` followed by `b`. */
FD_INLINE vec pick(vec a, vec b, bits index) {
#if defined(__clang__)
    vec picked = a;
#pragma unroll
    for (int i = 0; i < LANES; i++) picked[i] = index[i] < LANES ? a[index[i] % LANES] : b[index[i] % LANES];
    return picked;
#else
    return __builtin_shuffle(a, b, index);
#endif
}

FD_INLINE void transpose_vectors(vec *rows) {
    const bits lane = lane_numbers(), within = lane & (PIECE - 1), piece = lane - within;
    const bits low_halves = piece + (within >> 1) + (within & 1) * LANES, even_pieces = 2 * piece + within;
    vec next[LANES];
    /* Interleaving transposes each piece of PIECE neighbouring rows. */
#pragma GCC unroll 2
    for (int done = 1; done < PIECE; done *= 2) {
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) {
            int first = i / PIECE * PIECE + i % PIECE / 2;
            next[i] = pick(rows[first], rows[first + PIECE / 2], low_halves + i % 2 * (PIECE / 2));
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
    /* Parting the even pieces from the odd ones then transposes the pieces. */
#pragma GCC unroll 2
    for (int done = 1; done < PIECES; done *= 2) {
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) {
            int first = i % (LANES / 2) / PIECE * 2 * PIECE + i % PIECE;
            next[i] = pick(rows[first], rows[(first + PIECE) % LANES], even_pieces + i / (LANES / 2) * PIECE);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}

#endif
