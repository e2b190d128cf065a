// Batch norm's argument, and its arithmetic per channel, in float64.

// One value per channel, of any float type and stride.
struct Parameter {
    const char* data;  // may be null
    Index stride, type;  // in bytes; the place in launch.py's DTYPES

    INLINE double at(Index channel, double otherwise) const {
        if (!data) return otherwise;
        const void* address = data + channel * stride;
        if (type == 0) return *static_cast<const float32*>(address);
        if (type == 1) return *static_cast<const float64*>(address);
        if (type == 2) return widen(*static_cast<const float16*>(address));
        return widen(*static_cast<const bfloat16*>(address));
    }
};

// batch_norm.py packs this: every field has eight bytes.
struct Problem {
    Tiling tiling;
    Inputs inputs;
    Parameter gamma, beta;
    Element *out, *dresidual;  // `out` is y or dx
    double* statistics;  // (3, channels): mean, variance, count
    double* sums;  // (2, channels): the sums of g * normalised x, and of g
    double* partials;  // (fields, chunks, channels), if there are several chunks
    Index relu;
    double epsilon;

    INLINE double& partial(int field, Index chunk, Index channel) const {
        return partials[(field * tiling.chunks + chunk) * tiling.channels + channel];
    }

    INLINE double inverse_deviation(Index channel) const {
        // A constant channel has nothing to scale, even without an epsilon.
        const double padded = statistics[tiling.channels + channel] + epsilon;
        return padded == 0 ? 0 : 1 / sqrt(padded);
    }

    // What rounding the mean to the working precision leaves over.
    INLINE double remainder(Index channel) const { return statistics[channel] - Real(statistics[channel]); }
};

// With d = x - center:
//   y  = d * scale + shift
//   dx = g * scale + d * slope + offset
// The mean is subtracted first because x * a + b would cancel away the digits of x at a large mean.
struct Coefficients {
    Real center, scale, shift, slope, offset;
};

INLINE Coefficients coefficients_of(const Problem& p, Index channel, bool for_dx) {
    const Index channels = p.tiling.channels;
    const double inverse = p.inverse_deviation(channel), remainder = p.remainder(channel);
    const double scale = inverse * p.gamma.at(channel, 1);
    const double shift = fma(-remainder, scale, p.beta.at(channel, 0));
    Coefficients k = {Real(p.statistics[channel]), Real(scale), Real(shift), 0, 0};
    // Given statistics have a count of zero: they do not depend on x.
    const double count = for_dx ? p.statistics[2 * channels + channel] : 0;
    if (count > 0) {
        const double slope = -scale / count * inverse * p.sums[channel];
        k.slope = Real(slope);
        k.offset = Real(-scale / count * p.sums[channels + channel] - slope * remainder);
    }
    return k;
}

__shared__ Coefficients tile_coefficients[TILE_CHANNELS];

// One thread works out each channel of the tile for the whole block, which saves a launch.
INLINE void fetch_coefficients(const Problem& p, const Seat& seat, bool for_dx, Coefficients (&k)[OWNED]) {
    const Index channel = seat.first_channel + threadIdx.x;
    if (threadIdx.x < seat.width * OWNED && channel < p.tiling.channels) {
        tile_coefficients[threadIdx.x] = coefficients_of(p, channel, for_dx);
    }
    __syncthreads();
    if (seat.channel < p.tiling.channels) {
#pragma unroll
        for (int c = 0; c < OWNED; ++c) k[c] = tile_coefficients[seat.column * OWNED + c];
    }
}

// The moments of some values. Their mean is base + offset, kept apart so that a large one loses no digits.
struct Moments {
    double count, base, offset, squares;  // `squares` are of the distances from the mean
};

// Chan's formula over the parts that a column's threads hold, in two rounds: a rough mean, and then the
// distances from it. This thread holds `parts` parts of each of N channels: part_of(c, i) gives one.
template <int N, class PartOf>
INLINE void merge_column(const Seat& seat, Moments (&whole)[N], int parts, PartOf part_of) {
    double rough[2 * N] = {}, fine[2 * N] = {};
#pragma unroll
    for (int c = 0; c < N; ++c) {
        for (int i = 0; i < parts; ++i) {
            const Moments part = part_of(c, i);
            rough[c] += part.count;
            rough[N + c] += part.count * (part.base + part.offset);
        }
    }
    add_up_column(seat, rough);
#pragma unroll
    for (int c = 0; c < N; ++c) {
        whole[c].count = rough[c];
        whole[c].base = rough[c] > 0 ? rough[N + c] / rough[c] : 0;
        for (int i = 0; i < parts; ++i) {
            const Moments part = part_of(c, i);
            const double distance = (part.base - whole[c].base) + part.offset;
            fine[c] += part.count * distance;
            fine[N + c] += part.squares + part.count * distance * distance;
        }
    }
    add_up_column(seat, fine);
#pragma unroll
    for (int c = 0; c < N; ++c) {
        whole[c].offset = rough[c] > 0 ? fine[c] / rough[c] : 0;
        const double squares = fine[N + c] - fine[c] * whole[c].offset;
        whole[c].squares = squares < 0 ? 0 : squares;
    }
}

INLINE void store_statistics(const Problem& p, Index channel, const Moments& m) {
    p.statistics[channel] = m.base + m.offset;
    p.statistics[p.tiling.channels + channel] = m.count > 0 ? m.squares / m.count : 0;
    p.statistics[2 * p.tiling.channels + channel] = m.count;
}

// From the sums of g and of g * (x - center).
INLINE void store_sums(const Problem& p, Index channel, double plain, double weighted) {
    p.sums[channel] = (weighted - p.remainder(channel) * plain) * p.inverse_deviation(channel);
    p.sums[p.tiling.channels + channel] = plain;
}
