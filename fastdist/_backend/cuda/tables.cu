// Moving averages and optimizer steps of many arrays in one launch. Their table is the kernel's argument, so
// nothing is copied to the device first. tables.py packs the structs: every field has eight bytes.

constexpr int WIDE = 16 / sizeof(Real);

template <class Row>
struct Table {
    Index count;
    struct {
        Index first_block, size;
        Row row;
    } items[CAPACITY];
};

template <int N>
struct Lanes {};

template <class T>
INLINE bool starts_a_pack(const T* address) {
    return reinterpret_cast<Index>(address) % (WIDE * sizeof(T)) == 0;
}

// Calls update(row, offset, lanes) for this thread's packs of this block's array.
template <class Row, class Update>
INLINE void for_packs(const Table<Row>& table, Update update) {
    int low = 0;
    for (int high = table.count; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (table.items[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    const auto item = table.items[low];
    const Index start = (blockIdx.x - item.first_block) * BLOCK_ELEMENTS;
    const int size = item.size - start < BLOCK_ELEMENTS ? item.size - start : BLOCK_ELEMENTS;
    const int packed = item.row.is_aligned() ? size / WIDE * WIDE : 0;
    for (int i = threadIdx.x * WIDE; i < packed; i += THREADS * WIDE) {
        update(item.row, start + i, Lanes<WIDE>());
    }
    for (int i = packed + threadIdx.x; i < size; i += THREADS) update(item.row, start + i, Lanes<1>());
}

struct Average {
    Real* target;
    const Element* value;
    double rate;

    INLINE bool is_aligned() const { return starts_a_pack(target) && starts_a_pack(value); }
};

template <int N>
INLINE void move_towards(const Average& a, Index offset, Lanes<N>) {
    const Pack<Element, N> values = load<N>(a.value + offset);
    Pack<Real, N> averages = load<N>(a.target + offset);
    const Real rate = a.rate;
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
        const Real old = averages.lanes[lane], wanted = widen(values.lanes[lane]);
        // A rate of one copies exactly, even over a NaN.
        averages.lanes[lane] = rate == 1 ? wanted : fma(wanted - old, rate, old);
    }
    store(a.target + offset, averages);
}

KERNEL average(const Table<Average> table) {
    for_packs(table, [](const Average& a, Index offset, auto lanes) { move_towards(a, offset, lanes); });
}

struct Parameter {
    Real* value;
    const Real* gradient;
    Real *first, *second;  // the slots, or null

    INLINE bool is_aligned() const {
        return starts_a_pack(value) && starts_a_pack(gradient)
            && starts_a_pack(first) && starts_a_pack(second);
    }
};

enum Rule { SGD, ADAM, ADAGRAD };

// OptimizerStep in protocol.py has the formulas.
struct Step {
    Index rule, nesterov;
    double rate, gradient_scale, weight_decay, shrink, epsilon, momentum;
    double first_rate, second_rate, second_correction;
    Table<Parameter> table;
};

template <int N>
INLINE void descend(const Step& s, const Parameter& a, Index offset, Lanes<N>) {
    const Pack<Real, N> gradients = load<N>(a.gradient + offset);
    Pack<Real, N> values = load<N>(a.value + offset), first = {}, second = {};
    if (a.first) first = load<N>(a.first + offset);
    if (a.second) second = load<N>(a.second + offset);
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
        Real &p = values.lanes[lane], &m = first.lanes[lane], &v = second.lanes[lane];
        Real g = gradients.lanes[lane] * Real(s.gradient_scale);
        if (s.weight_decay != 0) g = fma(p, Real(s.weight_decay), g);
        if (s.rule == ADAM) {
            m = fma(g - m, Real(s.first_rate), m);
            v = fma(g * g - v, Real(s.second_rate), v);
            g = m / fma(sqrt(v), Real(s.second_correction), Real(s.epsilon));
        } else if (s.rule == ADAGRAD) {
            m = fma(g, g, m);
            g /= sqrt(m) + Real(s.epsilon);
        } else if (a.first) {
            m = fma(m, Real(s.momentum), g);
            g = s.nesterov ? fma(m, Real(s.momentum), g) : m;
        }
        p = fma(g, Real(-s.rate), p * Real(s.shrink));
    }
    store(a.value + offset, values);
    if (a.first) store(a.first + offset, first);
    if (a.second) store(a.second + offset, second);
}

KERNEL optimize(const Step s) {
    for_packs(s.table, [&](const Parameter& a, Index offset, auto lanes) { descend(s, a, offset, lanes); });
}
