// Sums over a block, for each channel of its tile. They are float64, and their order is fixed: atomic
// additions would not repeat bit for bit.

constexpr int WARPS = THREADS / 32, ENTRIES = THREADS * OWNED;

// The threads that add up one channel. Thread `number` leads the team of that number.
struct Team {
    const Tile& tile;
    const unsigned teams, number, rank, size;
    const Index channel;
    const bool exists, leads;

    INLINE explicit Team(const Tile& tile)
        : tile(tile),
          teams(ACROSS ? 1 << (32 - __clz(tile.t.tile_channels - 1)) : 1),
          number(threadIdx.x % teams),
          rank(threadIdx.x / teams),
          size(THREADS / teams),
          channel(tile.first_channel + number),
          exists(number < tile.t.tile_channels && channel < tile.t.channels),
          leads(exists && rank == 0) {}

    // Each thread leaves OWNED entries in shared memory. This visits a share of the channel's.
    template <class Visit>
    INLINE void for_entries(Visit visit) const {
        if constexpr (ACROSS) {
            const unsigned inner = tile.t.inner, channels = tile.t.tile_channels;
            const unsigned entries = exists ? tile.rows * tile.width * LANES / channels : 0;
            for (unsigned i = rank; i < entries; i += size) {
                visit((i / inner * channels + number) * inner + i % inner);
            }
        } else {
            visit(threadIdx.x);
        }
    }

    // The same for the partial results that the chunks left, as (chunks, channels).
    template <class Visit>
    INLINE void for_chunks(Visit visit) const {
        for (Index i = rank; exists && i < tile.t.chunks; i += size) visit(i * tile.t.channels + channel);
    }
};

struct Pair {
    double first, second;

    INLINE void operator+=(const Pair other) { first += other.first, second += other.second; }
};

__shared__ Pair warp_totals[WARPS][ACROSS ? 32 : 1], team_totals[32];

// Every member gets the team's total.
INLINE Pair add_up(const Team& team, Pair own) {
    for (int distance = 16; distance >= team.teams; distance /= 2) {
        own.first += __shfl_xor_sync(0xffffffffu, own.first, distance);
        own.second += __shfl_xor_sync(0xffffffffu, own.second, distance);
    }
    if (threadIdx.x % 32 < team.teams) warp_totals[threadIdx.x / 32][team.number] = own;
    __syncthreads();
    if (team.rank == 0) {
#pragma unroll 5
        for (int warp = 1; warp < WARPS; ++warp) own += warp_totals[warp][team.number];
        team_totals[team.number] = own;
    }
    __syncthreads();
    return team_totals[team.number];
}

// The moments of some values. Their mean is base + offset, kept apart so that a large one loses no digits.
struct Moments {
    double count, base, offset, squares;  // `squares` are of the distances from the mean
};

// Chan's formula in two rounds: a rough mean, and then the distances from it. for_parts(visit) calls
// visit(moments) for each of the parts that this member holds. The leader gets the result.
template <class ForParts>
INLINE Moments merge(const Team& team, ForParts for_parts) {
    Pair rough = {}, fine = {};
    for_parts([&](const Moments part) { rough += {part.count, part.count * (part.base + part.offset)}; });
    rough = add_up(team, rough);
    const double count = rough.first, base = count > 0 ? rough.second / count : 0;
    for_parts([&](const Moments part) {
        const double distance = (part.base - base) + part.offset;
        fine += {part.count * distance, part.squares + part.count * distance * distance};
    });
    fine = add_up(team, fine);
    if (!team.leads) return {};
    const double offset = count > 0 ? fine.first / count : 0, squares = fine.second - fine.first * offset;
    return {count, base, offset, squares < 0 ? 0 : squares};
}
