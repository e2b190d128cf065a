// Moving averages of many arrays in one launch. Their table is the kernel's argument, so nothing is
// copied to the device first.

// average.py packs these: every field has eight bytes.
struct Average {
    Real* target;
    const Element* value;
    Index size, first_block;
    double rate;
};

struct Averages {
    Index count;
    Average items[CAPACITY];
};

constexpr int WIDE = 16 / sizeof(Real);

template <int N>
INLINE void move_towards(Real* target, const Element* value, Real rate) {
    const Pack<Element, N> values = load<N>(value);
    Pack<Real, N> averages = load<N>(target);
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
        const Real old = averages.lanes[lane], wanted = widen(values.lanes[lane]);
        // A rate of one copies exactly, even over a NaN.
        averages.lanes[lane] = rate == 1 ? wanted : fma(wanted - old, rate, old);
    }
    store(target, averages);
}

template <class T>
INLINE bool starts_a_pack(const T* address) {
    return reinterpret_cast<Index>(address) % (WIDE * sizeof(T)) == 0;
}

KERNEL average(const Averages table) {
    int low = 0;
    for (int high = table.count; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (table.items[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    const Average a = table.items[low];
    const Index start = (blockIdx.x - a.first_block) * BLOCK_ELEMENTS;
    Real* target = a.target + start;
    const Element* value = a.value + start;
    const int size = a.size - start < BLOCK_ELEMENTS ? a.size - start : BLOCK_ELEMENTS;

    const int packed = starts_a_pack(target) && starts_a_pack(value) ? size / WIDE * WIDE : 0;
    for (int i = threadIdx.x * WIDE; i < packed; i += THREADS * WIDE) {
        move_towards<WIDE>(target + i, value + i, Real(a.rate));
    }
    for (int i = packed + threadIdx.x; i < size; i += THREADS) {
        move_towards<1>(target + i, value + i, Real(a.rate));
    }
}
