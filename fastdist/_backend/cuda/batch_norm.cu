// Batch norm's four passes. The two that sum leave a partial result for each chunk of positions, and a
// small kernel merges those in a fixed order: atomic additions would not repeat bit for bit.
//
// A thread's running sums take few values (see geometry.py); everything beyond them is float64.

// Explicit, so that backward's ReLU sees the very bits that forward's saw.
INLINE Real before_activation(const Problem& p, const Coefficients& k, const Item& item, int lane) {
    const Real y = fma(widen(item.x.lanes[lane]) - k.center, k.scale, k.shift);
    return p.inputs.residual ? y + widen(item.residual.lanes[lane]) : y;
}

INLINE Real gradient_behind_activation(const Problem& p, const Coefficients& k, const Item& item, int lane) {
    return p.relu && before_activation(p, k, item, lane) <= 0 ? 0 : widen(item.dy.lanes[lane]);
}

// Backward needs the residual only to redo the ReLU.
INLINE Inputs backward_inputs(const Problem& p) {
    return {p.inputs.x, p.relu ? p.inputs.residual : nullptr, p.inputs.dy, p.inputs.mask};
}

// A writing pass starts where the summing pass ended, whose last loads are still in the L2 cache.
INLINE Seat seat_from_the_end(const Tiling& t) { return seat_in(t, gridDim.x - 1 - blockIdx.x); }

KERNEL moments(const Problem p) {
    const Seat seat = seat_in(p.tiling, blockIdx.x);
    // Welford's update, on the distances from the first value: a float32 mean near 10,000 is too coarse.
    Real count = 0, first[LANES] = {}, mean[LANES] = {}, squares[LANES] = {};
    walk<4>(p.tiling, seat, {p.inputs.x, nullptr, nullptr, p.inputs.mask}, [&](const Item& item) {
        if (!item.counts) return;
        const Real share = 1 / ++count;
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) {
            const Real x = widen(item.x.lanes[lane]);
            if (count == 1) first[lane] = x;
            const Real distance = x - first[lane], surprise = distance - mean[lane];
            mean[lane] += surprise * share;
            squares[lane] += surprise * (distance - mean[lane]);
        }
    });

    Moments whole[OWNED];
    merge_column(seat, whole, LANES / OWNED, [&](int c, int i) {
        const int lane = ACROSS ? c : i;
        return Moments{count, first[lane], mean[lane], squares[lane]};
    });
    if (seat.row > 0 || seat.channel >= p.tiling.channels) return;
#pragma unroll
    for (int c = 0; c < OWNED; ++c) {
        if (p.tiling.chunks == 1) {
            store_statistics(p, seat.channel + c, whole[c]);
        } else {
            p.partial(0, seat.chunk, seat.channel + c) = whole[c].count;
            p.partial(1, seat.chunk, seat.channel + c) = whole[c].base;
            p.partial(2, seat.chunk, seat.channel + c) = whole[c].offset;
            p.partial(3, seat.chunk, seat.channel + c) = whole[c].squares;
        }
    }
}

KERNEL merge_moments(const Problem p) {
    const Seat seat(p.tiling.merge_width, 1, blockIdx.x, 0);
    const Index c = seat.channel, chunks = c < p.tiling.channels ? p.tiling.chunks : 0;
    Moments whole[1];
    merge_column(seat, whole, (chunks - seat.row + seat.rows - 1) / seat.rows, [&](int, int part) {
        const Index i = seat.row + Index(part) * seat.rows;
        return Moments{p.partial(0, i, c), p.partial(1, i, c), p.partial(2, i, c), p.partial(3, i, c)};
    });
    if (seat.row == 0 && chunks > 0) store_statistics(p, c, whole[0]);
}

KERNEL normalize(const Problem p) {
    const Seat seat = seat_from_the_end(p.tiling);
    Coefficients k[OWNED];
    fetch_coefficients(p, seat, false, k);
    walk<4>(p.tiling, seat, {p.inputs.x, p.inputs.residual, nullptr, p.inputs.mask}, [&](const Item& item) {
        Pack<Element, LANES> y;
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) {
            const Real value = before_activation(p, k[lane % OWNED], item, lane);
            narrow(!item.counts || (p.relu && value <= 0) ? 0 : value, y.lanes[lane]);
        }
        store(p.out + item.offset, y);
    });
}

KERNEL gradient_sums(const Problem p) {
    const Seat seat = seat_in(p.tiling, blockIdx.x);
    Coefficients k[OWNED];
    fetch_coefficients(p, seat, false, k);
    Real plain[LANES] = {}, weighted[LANES] = {};
    walk<2>(p.tiling, seat, backward_inputs(p), [&](const Item& item) {
        if (!item.counts) return;
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) {
            const Real g = gradient_behind_activation(p, k[lane % OWNED], item, lane);
            plain[lane] += g;
            weighted[lane] += g * (widen(item.x.lanes[lane]) - k[lane % OWNED].center);
        }
    });

    double totals[2 * OWNED] = {};
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
        totals[lane % OWNED] += plain[lane];
        totals[OWNED + lane % OWNED] += weighted[lane];
    }
    add_up_column(seat, totals);
    if (seat.row > 0 || seat.channel >= p.tiling.channels) return;
#pragma unroll
    for (int c = 0; c < OWNED; ++c) {
        if (p.tiling.chunks == 1) {
            store_sums(p, seat.channel + c, totals[c], totals[OWNED + c]);
        } else {
            p.partial(0, seat.chunk, seat.channel + c) = totals[c];
            p.partial(1, seat.chunk, seat.channel + c) = totals[OWNED + c];
        }
    }
}

KERNEL merge_gradient_sums(const Problem p) {
    const Seat seat(p.tiling.merge_width, 1, blockIdx.x, 0);
    const Index c = seat.channel, chunks = c < p.tiling.channels ? p.tiling.chunks : 0;
    double totals[2] = {};
    for (Index i = seat.row; i < chunks; i += seat.rows) {
        totals[0] += p.partial(0, i, c);
        totals[1] += p.partial(1, i, c);
    }
    add_up_column(seat, totals);
    if (seat.row == 0 && chunks > 0) store_sums(p, c, totals[0], totals[1]);
}

KERNEL input_gradient(const Problem p) {
    const Seat seat = seat_from_the_end(p.tiling);
    Coefficients ks[OWNED];
    fetch_coefficients(p, seat, true, ks);
    walk<2>(p.tiling, seat, backward_inputs(p), [&](const Item& item) {
        Pack<Element, LANES> dx, dresidual;
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) {
            const Coefficients& k = ks[lane % OWNED];
            const Real g = gradient_behind_activation(p, k, item, lane);
            const Real d = widen(item.x.lanes[lane]) - k.center;
            narrow(item.counts ? fma(g, k.scale, fma(d, k.slope, k.offset)) : 0, dx.lanes[lane]);
            narrow(item.counts ? g : 0, dresidual.lanes[lane]);
        }
        if (p.out) store(p.out + item.offset, dx);
        if (p.dresidual) store(p.dresidual + item.offset, dresidual);
    });
}
