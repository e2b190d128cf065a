/* A square of LANES vectors, transposed by the shuffles that every instruction set does quickly: those within
 * 16 bytes, and those that move whole pieces of 16 bytes. */
#ifndef FASTDIST_TRANSPOSE_H
#define FASTDIST_TRANSPOSE_H

#include "vector/simd.h"

enum { PIECE = 16 / sizeof(real), PIECES = VECTOR_BYTES / 16 };

/* Clang wants a shuffle's lanes as a list of constants. */
#define FD_2_LANES(lane, i, half) lane(i, half), lane((i + 1), half)
#define FD_4_LANES(lane, i, half) FD_2_LANES(lane, i, half), FD_2_LANES(lane, (i + 2), half)
#define FD_8_LANES(lane, i, half) FD_4_LANES(lane, i, half), FD_4_LANES(lane, (i + 4), half)
#define FD_16_LANES(lane, i, half) FD_8_LANES(lane, i, half), FD_8_LANES(lane, (i + 8), half)
#if defined(FD_FLOAT64)
#define FD_LANE_COUNT (VECTOR_BYTES / 8)
#else
#define FD_LANE_COUNT (VECTOR_BYTES / 4)
#endif
#if FD_LANE_COUNT == 16
#define FD_ALL_LANES FD_16_LANES
#elif FD_LANE_COUNT == 8
#define FD_ALL_LANES FD_8_LANES
#elif FD_LANE_COUNT == 4
#define FD_ALL_LANES FD_4_LANES
#else
#define FD_ALL_LANES FD_2_LANES
#endif

/* Lane i of the result is lane `lane(i, half)` of `a` followed by `b`. */
#if defined(__clang__)
#define FD_PICK(a, b, lane, half) __builtin_shufflevector(a, b, FD_ALL_LANES(lane, 0, half))
#else
#define FD_PICK(a, b, lane, half) __builtin_shuffle(a, b, (bits){FD_ALL_LANES(lane, 0, half)})
#endif
#define FD_INTERLEAVED(i, half) (i / PIECE * PIECE + half * PIECE / 2 + i % PIECE / 2 + i % 2 * LANES)
#define FD_ALTERNATE(i, half) ((i / PIECE * 2 + half) * PIECE + i % PIECE)

/* Within each piece, the lower or the upper halves of `a` and `b`, lane by lane. */
FD_INLINE vec interleave(vec a, vec b, int upper) {
    return upper ? FD_PICK(a, b, FD_INTERLEAVED, 1) : FD_PICK(a, b, FD_INTERLEAVED, 0);
}

/* The even or the odd pieces of `a`, and then those of `b`. */
FD_INLINE vec alternate_pieces(vec a, vec b, int odd) {
    return odd ? FD_PICK(a, b, FD_ALTERNATE, 1) : FD_PICK(a, b, FD_ALTERNATE, 0);
}

FD_INLINE void transpose_vectors(vec *rows) {
    vec next[LANES];
    /* Interleaving transposes each piece of PIECE neighbouring rows. */
    for (int done = 1; done < PIECE; done *= 2) {
        for (int i = 0; i < LANES; i++) {
            int first = i / PIECE * PIECE + i % PIECE / 2;
            next[i] = interleave(rows[first], rows[first + PIECE / 2], i % 2);
        }
        for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
    /* Parting the even pieces from the odd ones then transposes the pieces. */
    for (int done = 1; done < PIECES; done *= 2) {
        for (int i = 0; i < LANES; i++) {
            int first = i % (LANES / 2) / PIECE * 2 * PIECE + i % PIECE;
            next[i] = alternate_pieces(rows[first], rows[(first + PIECE) % LANES], i >= LANES / 2);
        }
        for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}

#endif
