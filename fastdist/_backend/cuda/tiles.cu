// How a block walks its tile of an (outer, channels, inner) array, and adds up what its threads found.
//
// A thread keeps the same channels throughout, and loads a pack of LANES values at each position:
//   ACROSS (inner == 1)   a position is a row, and a pack holds LANES channels
//   otherwise             a position is a pack within one channel's plane
// Neighbouring threads load neighbouring packs either way. geometry.py chooses the tiles.

constexpr int WARPS = THREADS / 32;
constexpr int OWNED = ACROSS ? LANES : 1;  // channels per thread
constexpr int TILE_CHANNELS = ACROSS ? 32 * LANES : 1;  // at most

struct Tiling {
    Index channels, inner, positions;
    Index width;  // threads side by side along the channels: a power of two, up to 32
    Index steps;  // positions per thread
    Index tiles, chunks;  // blocks along the channels, and along the positions
    Index merge_width;  // `width` in the kernels that merge the chunks
};

// Where a thread stands in its block, and the block in the array.
struct Seat {
    int width, column, row, rows;
    Index chunk, first_channel, channel;

    INLINE Seat(int width, int owned, unsigned tile, unsigned chunk)
        : width(width),
          column(threadIdx.x % width),
          row(threadIdx.x / width),
          rows(THREADS / width),
          chunk(chunk),
          first_channel(Index(tile) * width * owned),
          channel(first_channel + column * owned) {}
};

INLINE Seat seat_in(const Tiling& t, unsigned block) {
    return Seat(ACROSS ? t.width : 1, OWNED, block % unsigned(t.tiles), block / unsigned(t.tiles));
}

// A thread's positions, `rows` apart. Only the first one costs a division.
struct Cursor {
    Index position, stop, offset, stride;
    Index place, place_stride, inner, other_planes;  // unless ACROSS

    INLINE Cursor(const Tiling& t, const Seat& seat) {
        const Index start = seat.chunk * t.steps * seat.rows;
        position = start + seat.row;
        stop = start + t.steps * seat.rows;
        if (stop > t.positions) stop = t.positions;
        if (seat.channel >= t.channels) stop = 0;
        if constexpr (ACROSS) {
            offset = position * t.channels + seat.channel;
            stride = seat.rows * t.channels;
        } else {
            const Index plane = position * LANES / t.inner, planes = THREADS * LANES / t.inner;
            inner = t.inner;
            other_planes = (t.channels - 1) * inner;
            place = position * LANES - plane * inner;
            place_stride = THREADS * LANES - planes * inner;
            offset = (plane * t.channels + seat.channel) * inner + place;
            stride = planes * t.channels * inner + place_stride;
        }
    }

    INLINE void advance(int rows) {
        position += rows;
        offset += stride;
        if constexpr (!ACROSS) {
            place += place_stride;
            if (place >= inner) place -= inner, offset += other_planes;
        }
    }
};

struct Inputs {
    const Element *x, *residual, *dy;  // the last two may be null
    const bool* mask;  // one per position, or null
};

struct Item {
    Pack<Element, LANES> x, residual, dy;
    Index offset;
    bool inside, counts;
};

// Calls visit(item) at each of the thread's positions. Several loads are issued before the first is
// used, to hide their latency: the compiler cannot do that itself, as an output may be an input.
template <int AHEAD, class Visit>
INLINE void walk(const Tiling& t, const Seat& seat, const Inputs in, Visit visit) {
    Cursor cursor(t, seat);
    while (cursor.position < cursor.stop) {
        Item items[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            Item& item = items[i];
            item.inside = cursor.position < cursor.stop;
            if (item.inside) {
                item.offset = cursor.offset;
                item.x = load<LANES>(in.x + item.offset);
                if (in.residual) item.residual = load<LANES>(in.residual + item.offset);
                if (in.dy) item.dy = load<LANES>(in.dy + item.offset);
                item.counts = !in.mask || in.mask[cursor.position];
            }
            cursor.advance(seat.rows);
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            if (items[i].inside) visit(items[i]);
        }
    }
}

__shared__ double warp_totals[WARPS][2 * OWNED][32];

// Replaces each value by its total over the threads of the same column. The order of the additions is
// fixed, so a result repeats bit for bit.
template <int N>
INLINE void add_up_column(const Seat& seat, double (&values)[N]) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < N; ++n) {
        for (int distance = 16; distance >= seat.width; distance /= 2) {
            values[n] += __shfl_xor_sync(0xffffffffu, values[n], distance);
        }
        if (lane < seat.width) warp_totals[warp][n][lane] = values[n];
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < N; ++n) {
        values[n] = 0;
        for (int other = 0; other < WARPS; ++other) values[n] += warp_totals[other][n][seat.column];
    }
    __syncthreads();  // before the next call writes again
}
