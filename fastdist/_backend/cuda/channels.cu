// Batch norm's argument, and its arithmetic per channel, in float64.

// Where a kernel finds its statistics, or its sums. One that measures one of several chunks only leaves a
// partial result, for a second launch.
enum Source { KNOWN, MEASURED, PARTIALS };

// Where a parameter's gradient goes.
struct Destination {
    Vector vector;
    Index add;

    INLINE void take(Index channel, double value) const {
        if (vector.data) vector.set(channel, add ? vector.at(channel) + value : value);
    }
};

// batch_norm.py packs these structs: every field has eight bytes.
struct Problem {
    Index source;
    Tiling tiling;
    Inputs inputs;
    Vector gamma, beta;
    Element* out;  // y or dx; may be null
    double* statistics;  // (3, channels): mean, variance, count
    Index relu;
    double epsilon;
};

struct Forward : Problem {
    Moments* partials;
    Vector mean, variance;  // if given, they become the statistics
};

struct Backward : Problem {
    Pair* partials;
    double* sums;  // (2, channels): the sums of g * normalised x, and of g
    Element* dresidual;  // may be null
    Destination dgamma, dbeta;
};

struct Statistics {
    double mean, variance, count;
};

INLINE Statistics load_statistics(const Problem& p, Index channel) {
    const Index channels = p.tiling.channels;
    return {p.statistics[channel], p.statistics[channels + channel], p.statistics[2 * channels + channel]};
}

INLINE void store_statistics(const Problem& p, Index channel, const Statistics& s) {
    p.statistics[channel] = s.mean;
    p.statistics[p.tiling.channels + channel] = s.variance;
    p.statistics[2 * p.tiling.channels + channel] = s.count;
}

INLINE Statistics statistics_of(const Moments& m) {
    // Squares that overflowed become NaN. An infinite variance would quietly give y = beta.
    const double squares = m.squares + (m.squares - m.squares);
    return {m.base + m.offset, m.count > 0 ? squares / m.count : 0, m.count};
}

// With d = x - center:
//   normalised x = d * inverse, but for the remainder
//   y  = d * scale + shift
//   dx = (g + d * slope + offset) * scale
// The mean is subtracted first because x * a + b would cancel away the digits of x at a large mean.
struct Coefficients {
    Real center, inverse, scale, shift, slope, offset;
};

struct Channel {
    double count, inverse, remainder;  // the last is what rounding the mean to `center` leaves over
    Coefficients k;

    INLINE Channel(const Problem& p, Index channel, const Statistics& s) {
        const double padded = s.variance + p.epsilon;
        count = s.count;
        inverse = padded == 0 ? 0 : 1 / sqrt(padded);  // a constant channel has nothing to scale
        remainder = s.mean - Real(s.mean);
        const double scale = inverse * p.gamma.at(channel, 1);
        const double shift = fma(-remainder, scale, p.beta.at(channel));
        k = {Real(s.mean), Real(inverse), Real(scale), Real(shift), 0, 0};
    }

    // From the sums of g * d * inverse and of g, those of g * normalised x and of g.
    INLINE Pair corrected(const Pair& sums) const {
        return {sums.first - remainder * inverse * sums.second, sums.second};
    }

    INLINE Coefficients for_dx(const Pair& sums) const {
        if (count == 0) return k;  // no value of x entered the statistics
        const double slope = -inverse * sums.first / count, offset = -sums.second / count - slope * remainder;
        return {k.center, k.inverse, k.scale, k.shift, Real(slope), Real(offset)};
    }
};

__shared__ Coefficients tile_coefficients[32];

// The leaders have filled in tile_coefficients.
INLINE void fetch_coefficients(const Tile& tile, Coefficients (&k)[OWNED]) {
    __syncthreads();
#pragma unroll
    for (int c = 0; c < OWNED; ++c) {
        k[c] = tile.is_busy() ? tile_coefficients[tile.channel_of(c)] : Coefficients{};
    }
}
