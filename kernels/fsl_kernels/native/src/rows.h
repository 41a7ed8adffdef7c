// Rows as the products take them: float32 copies, centred, and padded with zeros to whole vectors.
#pragma once

#include <cmath>

#include "simd.h"

// Returns the copy's squared length, spread over the lanes.
template <class Value>
INLINE Floats copy_row(const Value* row, const float* centre, Index width, float* copy) {
    Floats squares[2] = {};
    const auto step = [&](Index d, Floats value, Floats& sum) {
        value -= load(centre + d);
        store(copy + d, value);
        sum += value * value;
    };
    Index d = 0;
    for (; d + 4 * LANES <= width; d += 4 * LANES) {
        UNROLL
        for (int v = 0; v < 4; ++v) step(d + v * LANES, load(row + d + v * LANES), squares[v % 2]);
    }
    for (; d < width; d += LANES) step(d, load(row + d, width - d), squares[0]);
    return squares[0] + squares[1];
}

// Of two copies, spread over the lanes.
INLINE Floats dot(const float* first, const float* second, Index width) {
    Floats sums[2] = {};
    Index d = 0;
    for (; d + 3 * LANES < width; d += 4 * LANES) {
        UNROLL
        for (int v = 0; v < 4; ++v) sums[v % 2] += load(first + d + v * LANES) * load(second + d + v * LANES);
    }
    for (; d < width; d += LANES) sums[0] += load(first + d) * load(second + d);
    return sums[0] + sums[1];
}

// For cosines, of up to a vector of copies: each is `shrinks` times its row, and `inverses` is one over its length.
// A row whose squares leave float32's range is brought to unit length. A zero vector has an inverse of zero.
INLINE void measure_rows(float* copies, Index pitch, Index count, Index width, Floats squares, float* inverses,
                         float* shrinks) {
    store(inverses, inverse_root(squares));
    store(shrinks, splat(1));
    unsigned extreme = not_below(splat(1e-24f), squares) | not_below(squares, splat(1e24f));
    for (extreme &= (1u << count) - 1; extreme; extreme &= extreme - 1) {
        const int i = __builtin_ctz(extreme);
        float* copy = copies + i * pitch;
        double sum = 0;
        for (Index d = 0; d < width; ++d) sum += double(copy[d]) * double(copy[d]);
        const double shrink = sum == 0 ? 1 : 1 / std::sqrt(sum);
        for (Index d = 0; d < width; ++d) copy[d] = static_cast<float>(copy[d] * shrink);
        inverses[i] = sum != 0, shrinks[i] = static_cast<float>(shrink);
    }
}
