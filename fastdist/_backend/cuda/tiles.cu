// How a block walks its part of an (outer, channels, inner) array. geometry.py chooses the parts.
//
// A tile is a few channels, and a block takes one chunk of a tile's positions. At each position a thread
// loads a pack of LANES values, whose channels never change:
//   ACROSS      the array is a matrix, a position is a row, and a thread keeps one pack of columns
//   otherwise   a tile is one channel, and a position is a pack within one of its planes
// Neighbouring threads load neighbouring packs either way.

constexpr int OWNED = ACROSS ? LANES : 1;  // channels per thread, which may repeat
constexpr int RUN = 64;  // the most packs that a thread adds up in the working precision

struct Tiling {
    Index channels, inner, positions;
    Index pitch;  // values in a row
    Index tile_channels, width;  // of a tile: at most 32, and the packs side by side
    Index steps;  // positions per thread
    Index tiles, chunks;
    Index stride, place_stride;  // from a thread's position to its next: in the array, and within a plane
};

// Where a block stands in the array, and a thread in the block.
struct Tile {
    const Tiling& t;
    const unsigned width, rows, column, row, chunk;
    const Index first_channel;

    INLINE explicit Tile(const Tiling& t)
        : t(t),
          width(ACROSS ? t.width : 1),
          rows(THREADS / width),
          column(threadIdx.x % width),
          row(threadIdx.x / width),
          chunk(blockIdx.x / unsigned(t.tiles)),
          first_channel(blockIdx.x % unsigned(t.tiles) * t.tile_channels) {}

    INLINE Index first_position() const { return chunk * t.steps * rows; }

    INLINE Index first_value() const { return first_channel * t.inner + column * LANES; }

    INLINE bool is_busy() const { return !ACROSS || (row < rows && first_value() < t.pitch); }

    // Counted from the tile's first.
    INLINE unsigned channel_of(int lane) const {
        return ACROSS ? (column * LANES + lane) / unsigned(t.inner) % unsigned(t.tile_channels) : 0;
    }
};

// A thread's positions, `rows` apart, from the first or from the last.
template <bool REVERSED>
struct Cursor {
    const Tile& tile;
    Index offset, place;  // in the array; within a plane, unless ACROSS
    unsigned index, length;  // within the chunk

    INLINE explicit Cursor(const Tile& tile) : tile(tile) {
        const Tiling& t = tile.t;
        const Index most = t.steps * tile.rows, rest = t.positions - tile.first_position();
        length = !tile.is_busy() ? 0 : rest < most ? rest : most;
        index = tile.row + (REVERSED ? most - tile.rows : 0);
        const Index position = tile.first_position() + index;
        if constexpr (ACROSS) {
            offset = position * t.pitch + tile.first_value();
        } else {
            const Index plane = position * LANES / t.inner;
            place = position * LANES - plane * t.inner;
            offset = plane * t.pitch + tile.first_value() + place;
        }
    }

    INLINE void advance() {
        constexpr int SIGN = REVERSED ? -1 : 1;
        const Tiling& t = tile.t;
        index += SIGN * int(tile.rows);  // before the first position, it wraps around to a large number
        offset += SIGN * t.stride;
        if constexpr (!ACROSS) {
            place += SIGN * t.place_stride;
            if (REVERSED ? place < 0 : place >= t.inner) {
                place -= SIGN * t.inner;
                offset += SIGN * (t.pitch - t.inner);
            }
        }
    }
};

struct Inputs {
    const Element *x, *residual, *dy;  // the last two may be null
    const bool* mask;  // one per position, or null
};

// A pack as the words that were loaded. Taking half values apart at once would double their registers.
template <class T, bool PAIRED = sizeof(T) == 2 && (LANES > 1)>
struct Loaded {
    Pack<T, LANES> pack;

    INLINE void read(const T* address) { pack = load<LANES>(address); }
    INLINE Real operator[](int lane) const { return widen(pack.lanes[lane]); }
};

template <class T>
struct Loaded<T, true> {
    Pack<unsigned, (LANES + 1) / 2> pack;

    INLINE void read(const T* address) { pack = *reinterpret_cast<const decltype(pack)*>(address); }
    INLINE Real operator[](int lane) const {
        return widen(T{static_cast<unsigned short>(pack.lanes[lane / 2] >> lane % 2 * 16)});
    }
};

struct Item {
    Loaded<Element> x, residual, dy;
    Index offset;
    bool inside, counts, has_residual;
};

// Calls visit(item) at the cursor's next positions. AHEAD of them are loaded before the first is used, to
// hide the latency: the compiler cannot do that itself, as an output may be an input.
template <int AHEAD, bool RESIDUAL = false, bool REVERSED, class Visit>
INLINE void walk(Cursor<REVERSED>& cursor, int steps, const Inputs in, Visit visit) {
    if constexpr (!RESIDUAL) {
        // A third array leaves registers for fewer positions.
        if (in.residual) return walk<(AHEAD + 1) / 2, true>(cursor, steps, in, visit);
    }
    static_assert(RUN % AHEAD == 0, "a run must leave the cursor where the next one starts");
#pragma unroll 1
    for (int step = 0; step < steps; step += AHEAD) {
        Item items[AHEAD] = {};  // or their registers would count as live from the start of the kernel
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            Item& item = items[i];
            item.has_residual = RESIDUAL;
            item.inside = cursor.index < cursor.length;
            if (item.inside) {
                item.offset = cursor.offset;
                item.x.read(in.x + item.offset);
                if (RESIDUAL) item.residual.read(in.residual + item.offset);
                if (in.dy) item.dy.read(in.dy + item.offset);
                item.counts = !in.mask || in.mask[cursor.tile.first_position() + cursor.index];
            }
            cursor.advance();
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            if (items[i].inside) visit(items[i]);
        }
    }
}
