// Selections that take PyTorch longer than scoring an episode does: drawing it, gathering it, and reading its answers.
#pragma once

#include <cmath>

#include "lookahead.h"
#include "threads.h"

// SplitMix64's output number `index`, as fsl_fast/_utils/randomness.py has it.
INLINE Index random_bits(Index start, Index index) {
    std::uint64_t state = std::uint64_t(start) + std::uint64_t(index) * 0x9e3779b97f4a7c15;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    state = (state ^ state >> 27) * 0x94d049bb133111eb;
    return Index(state ^ state >> 31);
}

// The indices of the k smallest of `count` random values, smallest first. The values all differ, and k ≤ count.
// `values` and `indices` are scratch, with room for `count` and a vector more.
inline void draw(Index start, Index count, Index k, Index* values, Index* indices, Index* out) {
    // The values are uniform, so a bound with a few standard deviations to spare nearly always keeps enough of them.
    Index kept = 0;
    for (double fraction = (double(k) + 3 * std::sqrt(double(k)) + 2) / double(count); kept < k; fraction *= 2) {
        for (Index i = 0; i < count; ++i) values[i] = random_bits(start, i), indices[i] = i;
        kept = count;
        if (fraction > 0.5) break;
        const Index bound = Index((fraction - 0.5) * 0x1p64);
        kept = 0;
        for (Index i = 0; i < count; ++i)
            if (__builtin_expect(values[i] < bound, 0)) values[kept] = values[i], indices[kept++] = i;
    }
    constexpr Index SHORT = 128;  // counting ranks has no branch to mispredict, and beats a sort up to here
    if (kept > SHORT) {
        std::sort(indices, indices + kept,
                  [&](Index a, Index b) { return random_bits(start, a) < random_bits(start, b); });
        return void(std::copy_n(indices, k, out));
    }
    using Wide = Index __attribute__((vector_size(sizeof(Floats))));
    constexpr Index WIDE = sizeof(Wide) / 8;
    std::fill_n(values + kept, WIDE, 0);
    for (Index first = 0; first < kept; first += WIDE) {
        const Wide own = load_as<Wide>(values + first);
        Wide ranks = {};
        for (Index j = 0; j < kept; ++j) ranks = values[j] < own ? ranks + 1 : ranks;
        for (Index i = 0; i < std::min(WIDE, kept - first); ++i)
            if (ranks[i] < k) out[ranks[i]] = indices[first + i];
    }
}

inline void draw_many(const Index* starts, const Index* counts, Index draws, Index k, Index* out, Index threads) {
    const Index max_count = *std::max_element(counts, counts + draws) + LANES;
    parallel_ranges(draws, threads_for(50.0 * double(draws * max_count), threads), [&](Range some) {
        Buffer<Index> values(max_count), indices(max_count);
        for (Index i = some.begin; i < some.end; ++i) draw(starts[i], counts[i], k, values, indices, out + i * k);
    });
}

// out[i] = rows[indices[i]]. Returns true, having written nothing, if an index is out of range.
inline bool gather(const float* rows, Index count, Index width, const Index* indices, Index length, float* out,
                   Index threads) {
    constexpr Index AHEAD = 16;
    if (std::any_of(indices, indices + length, [&](Index index) { return index < 0 || index >= count; })) return true;
    parallel_ranges(length, threads_for(16.0 * double(length * width), threads), [&](Range some) {
        for (Index i = some.begin; i < some.end; ++i) {
            if (i + AHEAD < length) prefetch_row(rows + indices[i + AHEAD] * width, width);
            copy_values(rows + indices[i] * width, width, out + i * width);
        }
    });
    return false;
}

// As torch.max along the last axis: the first of equal values, and the first NaN before any number.
inline void row_maxima(const float* values, Index rows, Index columns, float* maxima, Index* indices, Index threads) {
    parallel_ranges(divide_up(rows, LANES), threads_for(16.0 * double(rows * columns), threads), [&](Range some) {
        for (Index row = some.begin * LANES; row < some.end * LANES; row += LANES) {
            const Index count = std::min<Index>(LANES, rows - row);
            Floats best = splat(-INF);
            Ints where = {};
            for (Index first = 0; first < columns; first += LANES) {
                const Index some_columns = std::min<Index>(LANES, columns - first);
                float square[LANES * LANES];
                transpose(values + row * columns + first, columns, count, some_columns, square, LANES, true);
                for (Index i = 0; i < some_columns; ++i) {
                    const Floats value = load(square + i * LANES);
                    const Ints is_better = ~(value <= best) & (best == best);
                    best = is_better ? value : best;
                    where = is_better ? static_cast<std::int32_t>(first + i) : where;
                }
            }
            store(maxima + row, best, count);
            for (Index i = 0; i < count; ++i) indices[row + i] = where[i];
        }
    });
}
