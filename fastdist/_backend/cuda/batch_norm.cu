// Batch norm: one kernel for each direction, which sums and then writes. Where a block holds whole channels
// that is one launch. Otherwise a first launch leaves each chunk's sums, and in the second every block
// merges those of its tile for itself, so no block ever waits for another.
//
// Writing starts where summing ended, whose last loads are still in the cache.

// Positions that forward loads ahead, and backward, which reads two arrays and keeps more coefficients.
constexpr int DEEP = 8 / BLOCKS_PER_MULTIPROCESSOR;
constexpr int SHALLOW = sizeof(Real) == 8 && OWNED > 1 ? DEEP / 4 : DEEP / 2;

__shared__ Real entries[3][ENTRIES], counts[THREADS];
// Each leader's results of the runs so far. They would otherwise take registers in every thread.
__shared__ Moments earlier_moments[32];
__shared__ Pair earlier_sums[32];

// Explicit, so that backward's ReLU sees the very bits that forward's saw.
INLINE Real before_activation(const Coefficients& k, const Item& item, int lane) {
    const Real y = fma(item.x[lane] - k.center, k.scale, k.shift);
    return item.has_residual ? y + item.residual[lane] : y;
}

INLINE Real behind_activation(bool relu, const Coefficients& k, const Item& item, int lane) {
    return !item.counts || (relu && before_activation(k, item, lane) <= 0) ? 0 : item.dy[lane];
}

INLINE int next_run(int steps_left) { return steps_left < RUN ? steps_left : RUN; }

INLINE Moments moments_of_chunk(const Problem& p, const Team& team) {
    constexpr int GROUP = LANES / OWNED;  // of a pack's values, those that share a running mean
    const Inputs in = {p.inputs.x, nullptr, nullptr, p.inputs.mask};
    Cursor<false> cursor(team.tile);
    if (team.leads) earlier_moments[team.number] = {};
    for (int left = p.tiling.steps;; left -= RUN) {
        // Welford's update, on the distances from the first value: a float32 mean near 10,000 is too coarse.
        Real packs = 0, first[OWNED] = {}, mean[OWNED] = {}, squares[OWNED] = {};
        walk<DEEP>(cursor, next_run(left), in, [&](const Item& item) {
            if (!item.counts) return;
            const Real share = reciprocal(++packs);
#pragma unroll
            for (int c = 0; c < OWNED; ++c) {
                if (packs == 1) first[c] = item.x[c];
                Real distance = item.x[c] - first[c];
                if constexpr (GROUP > 1) {
#pragma unroll
                    for (int lane = 1; lane < GROUP; ++lane) distance += item.x[lane] - first[c];
                    distance /= GROUP;
#pragma unroll
                    for (int lane = 0; lane < GROUP; ++lane) {
                        const Real within = item.x[lane] - first[c] - distance;
                        squares[c] += within * within;
                    }
                }
                const Real surprise = distance - mean[c];
                mean[c] += surprise * share;
                squares[c] += GROUP * surprise * (distance - mean[c]);
            }
        });

        counts[threadIdx.x] = packs * GROUP;
#pragma unroll
        for (int c = 0; c < OWNED; ++c) {
            const int entry = threadIdx.x * OWNED + c;
            entries[0][entry] = first[c], entries[1][entry] = mean[c], entries[2][entry] = squares[c];
        }
        __syncthreads();
        const Moments whole = merge(team, [&](auto visit) {
            if (team.leads) visit(earlier_moments[team.number]);
            team.for_entries([&](int i) {
                visit({counts[i / OWNED], entries[0][i], entries[1][i], entries[2][i]});
            });
        });
        if (left <= RUN) return whole;
        if (team.leads) earlier_moments[team.number] = whole;
    }
}

KERNEL forward(const Forward p) {
    const Tile tile(p.tiling);
    const Team team(tile);
    Moments moments = {};
    if (p.source == MEASURED) {
        moments = moments_of_chunk(p, team);
        if (p.tiling.chunks > 1) {
            if (team.leads) p.partials[tile.chunk * p.tiling.channels + team.channel] = moments;
            return;
        }
    } else if (p.source == PARTIALS) {
        moments = merge(team, [&](auto visit) { team.for_chunks([&](Index i) { visit(p.partials[i]); }); });
    }

    if (team.leads) {
        const Index c = team.channel;
        Statistics s;
        if (p.source == KNOWN && !p.mean.data) {
            s = load_statistics(p, c);
        } else {
            s = p.mean.data ? Statistics{p.mean.at(c), p.variance.at(c), 0} : statistics_of(moments);
            if (tile.chunk == 0) store_statistics(p, c, s);
        }
        tile_coefficients[team.number] = Channel(p, c, s).k;
    }
    if (!p.out) return;

    Coefficients k[OWNED];
    fetch_coefficients(tile, k);
    Cursor<true> cursor(tile);
    const Inputs in = {p.inputs.x, p.inputs.residual, nullptr, p.inputs.mask};
    walk<DEEP>(cursor, p.tiling.steps, in, [&](const Item& item) {
        Pack<Element, LANES> y;
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) {
            const Real value = before_activation(k[lane % OWNED], item, lane);
            narrow(!item.counts || (p.relu && value <= 0) ? 0 : value, y.lanes[lane]);
        }
        store(p.out + item.offset, y);
    });
}

// The sums of g * d * inverse and of g. It also writes dresidual, which is g.
INLINE Pair sums_of_chunk(const Backward& p, const Team& team) {
    Coefficients k[OWNED];
    fetch_coefficients(team.tile, k);
    Cursor<false> cursor(team.tile);
    if (team.leads) earlier_sums[team.number] = {};
    for (int left = p.tiling.steps;; left -= RUN) {
        Real weighted[OWNED] = {}, plain[OWNED] = {};
        walk<SHALLOW>(cursor, next_run(left), p.inputs, [&](const Item& item) {
            Pack<Element, LANES> dresidual;
#pragma unroll
            for (int c = 0; c < OWNED; ++c) {
                Real pack_weighted = 0, pack_plain = 0;
#pragma unroll
                for (int lane = c; lane < LANES; lane += OWNED) {
                    const Real g = behind_activation(p.relu, k[c], item, lane);
                    pack_weighted += g * ((item.x[lane] - k[c].center) * k[c].inverse);
                    pack_plain += g;
                    narrow(g, dresidual.lanes[lane]);
                }
                if (item.counts) weighted[c] += pack_weighted, plain[c] += pack_plain;
            }
            if (p.dresidual) store(p.dresidual + item.offset, dresidual);
        });

#pragma unroll
        for (int c = 0; c < OWNED; ++c) {
            entries[0][threadIdx.x * OWNED + c] = weighted[c], entries[1][threadIdx.x * OWNED + c] = plain[c];
        }
        __syncthreads();
        Pair sums = team.leads ? earlier_sums[team.number] : Pair{};
        team.for_entries([&](int i) { sums += {entries[0][i], entries[1][i]}; });
        sums = add_up(team, sums);
        if (left <= RUN) return sums;
        if (team.leads) earlier_sums[team.number] = sums;
    }
}

KERNEL backward(const Backward p) {
    const Tile tile(p.tiling);
    const Team team(tile);
    const Index c = team.channel, channels = p.tiling.channels;
    Pair sums = {};
    if (p.source == MEASURED) {
        if (team.leads) tile_coefficients[team.number] = Channel(p, c, load_statistics(p, c)).k;
        sums = sums_of_chunk(p, team);
        if (p.tiling.chunks > 1) {
            if (team.leads) p.partials[tile.chunk * channels + c] = sums;
            return;
        }
    } else if (p.source == PARTIALS) {
        team.for_chunks([&](Index i) { sums += p.partials[i]; });
        sums = add_up(team, sums);
    }

    if (team.leads) {
        const Channel channel(p, c, load_statistics(p, c));
        sums = p.source == KNOWN ? Pair{p.sums[c], p.sums[channels + c]} : channel.corrected(sums);
        if (p.source != KNOWN && tile.chunk == 0) {
            p.sums[c] = sums.first, p.sums[channels + c] = sums.second;
            p.dgamma.take(c, sums.first), p.dbeta.take(c, sums.second);
        }
        tile_coefficients[team.number] = channel.for_dx(sums);
    }
    if (!p.out) return;

    Coefficients ks[OWNED];
    fetch_coefficients(tile, ks);
    // If summing left g in dresidual, that is one array to read in place of two.
    const bool has_g = p.dresidual && p.source != KNOWN, relu = p.relu && !has_g;
    const Inputs in = has_g ? Inputs{p.inputs.x, nullptr, p.dresidual, p.inputs.mask} : p.inputs;
    Cursor<true> cursor(tile);
    walk<SHALLOW>(cursor, p.tiling.steps, in, [&](const Item& item) {
        Pack<Element, LANES> dx, dresidual;
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) {
            const Coefficients& k = ks[lane % OWNED];
            const Real g = behind_activation(relu, k, item, lane), d = item.x[lane] - k.center;
            narrow(item.counts ? (g + fma(d, k.slope, k.offset)) * k.scale : 0, dx.lanes[lane]);
            narrow(g, dresidual.lanes[lane]);
        }
        store(p.out + item.offset, dx);
        if (p.dresidual && !has_g) store(p.dresidual + item.offset, dresidual);
    });
}
