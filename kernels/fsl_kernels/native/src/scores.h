// Scores a block of support rows against a tile of queries. Queries lie in the lanes, so that whatever follows, be it a
// maximum or a sum over rows, needs nothing across lanes.
#pragma once

#include <cmath>

#include "episode.h"
#include "product.h"

#ifndef AH
#define AH 2048
#endif
#ifndef BR
#define BR 48
#endif
constexpr Index BLOCK_ROWS = BR;
constexpr Index FEW_QUERIES = LANES / 4;  // would leave the lanes empty, so the width lies in them instead

// Copies a row as float32, less the centre and padded with zeros to whole vectors. Returns its squared length.
template <class Value>
INLINE float copy_row(const Value* row, const float* centre, Index width, float* copy) {
    Floats squares[2] = {};
    const auto step = [&](Index d, Floats value, Floats& sum) {
        value -= load(centre + d);
        store(copy + d, value);
        sum += value * value;
    };
    Index d = 0;
    for (; d + 2 * LANES <= width; d += 2 * LANES)
        step(d, load(row + d), squares[0]), step(d + LANES, load(row + d + LANES), squares[1]);
    for (; d < width; d += LANES) step(d, load(row + d, width - d), squares[0]);
    return sum_lanes(squares[0] + squares[1]);
}

INLINE float dot(const float* first, const float* second, Index width) {
    Floats sums[2] = {};
    Index d = 0;
    for (; d + LANES < width; d += 2 * LANES) {
        sums[0] += load(first + d) * load(second + d);
        sums[1] += load(first + d + LANES) * load(second + d + LANES);
    }
    if (d < width) sums[0] += load(first + d) * load(second + d);
    return sum_lanes(sums[0] + sums[1]);
}

// For cosines: a copied row is `shrink` times the original, and `inverse` is one over the copy's length.
struct Norm {
    float inverse = 1, shrink = 1;

    // A row whose squares leave float32's range is brought to unit length. A zero vector has an inverse of zero.
    static INLINE Norm of(float* copy, Index width, float square) {
        if (square > 1e-24f && square < 1e24f) return {1 / std::sqrt(square), 1};
        double sum = 0;
        for (Index d = 0; d < width; ++d) sum += double(copy[d]) * double(copy[d]);
        if (sum == 0) return {0, 1};
        const double shrink = 1 / std::sqrt(sum);
        for (Index d = 0; d < width; ++d) copy[d] = static_cast<float>(copy[d] * shrink);
        return {1, static_cast<float>(shrink)};
    }
};

// Some of an episode's queries, centred or of unit length. An ignored one is zero.
class Queries {
  public:
    const Range range;
    const Index lanes;    // their number, rounded up to whole vectors
    Buffer<float> rows;   // [lanes, pitch] if they are kept
    Buffer<float> tiles;  // each is [width, its lanes]
    Buffer<float> inverse_norms;
    Buffer<std::int32_t> targets;  // as `code` gives them

    Queries(const Episode& episode, Range some, bool keep_rows)
        : range(some),
          lanes(round_up(some.size(), LANES)),
          rows((keep_rows ? some.size() : std::min<Index>(some.size(), LANES)) * episode.pitch),
          tiles(episode.queries > FEW_QUERIES ? lanes * episode.width : 0),
          inverse_norms(lanes) {
        for (Index first = 0; first < range.size(); first += LANES) {
            const Index count = std::min<Index>(LANES, range.size() - first), tile = first / TILE * TILE;
            float* copies = rows + (keep_rows ? first * episode.pitch : 0);
            episode.lookahead.advance(PL / 2);
            copy(episode, first, count, copies);
            episode.lookahead.advance(PL / 2);
            if (tiles) {
                float* columns = tiles + tile * episode.width + (first - tile);
                transpose(copies, episode.pitch, count, episode.width, columns, tile_lanes(tile), true);
            }
        }
        if (episode.targets) code_targets(episode.targets + range.begin);
    }

    Index tile_lanes(Index tile) const { return std::min<Index>(TILE, lanes - tile); }
    Index tile_queries(Index tile) const { return std::min<Index>(TILE, range.size() - tile); }

    // A label in 32 bits, which equals a target's code only if the label equals that target.
    std::int32_t code(Index label) const {
        if (label <= INT32_MAX) return static_cast<std::int32_t>(label);
        const Index *begin = large_, *end = begin + large_count_, *found = std::lower_bound(begin, end, label);
        return found != end && *found == label ? static_cast<std::int32_t>(-3 - (found - begin)) : -2;
    }

  private:
    Buffer<Index> large_;  // the targets beyond 32 bits, sorted
    Index large_count_ = 0;

    void copy(const Episode& episode, Index first, Index count, float* copies) {
        const Index width = episode.width, padded = round_up(width, LANES), start = range.begin + first;
        float squares[LANES];
        episode.query.typed([&](auto* data) {
            for (Index i = 0; i < count; ++i) {
                float* row = copies + i * episode.pitch;
                if (episode.targets && episode.targets[start + i] < 0) std::fill_n(row, padded, squares[i] = 0);
                else squares[i] = copy_row(data + (start + i) * episode.query.row_stride, episode.centre, width, row);
            }
        });
        if (episode.problem.metric != Metric::cosine) return;
        for (Index i = 0; i < count; ++i) {
            float* row = copies + i * episode.pitch;
            const Norm norm = Norm::of(row, width, squares[i]);
            for (Index d = 0; d < width; d += LANES) store(row + d, load(row + d) * norm.inverse);
            inverse_norms[first + i] = norm.inverse * norm.shrink;
        }
    }

    void code_targets(const Index* given) {
        const Index* end = given + range.size();
        const auto is_large = [](Index target) { return target > INT32_MAX; };
        large_count_ = std::count_if(given, end, is_large);
        large_.allocate(large_count_);
        if (large_) std::sort(&large_[0], std::copy_if(given, end, &large_[0], is_large));
        targets.allocate(lanes);
        for (Index i = 0; i < lanes; ++i) targets[i] = i < range.size() && given[i] >= 0 ? code(given[i]) : -1;
    }
};

// The next few rows of the walk, without padding, and their scores against one tile of queries.
class Block {
  public:
    Index count = 0;
    Index rows[BLOCK_ROWS], labels[BLOCK_ROWS];
    Norm norms[BLOCK_ROWS];
    Buffer<float> values;                         // [count, pitch]
    alignas(64) float scores[BLOCK_ROWS * TILE];  // [count, the tile's lanes]

    Block(const Episode& episode, float scale)
        : values(std::min(BLOCK_ROWS, episode.length) * episode.pitch), episode_(episode), scale_(scale) {}

    // Calls `body` for each block of a part of the walk that has any rows.
    template <class Body>
    void walk(Range part, Body body) {
        for (Index begin = part.begin; begin < part.end; begin += BLOCK_ROWS) {
            read({begin, std::min(begin + BLOCK_ROWS, part.end)});
            if (count) body();
        }
    }

    void score(const Queries& queries, Index tile) {
        const Index lanes = queries.tile_lanes(tile), width = episode_.width;
        if (queries.tiles) {
            multiply({values, episode_.pitch, 1, queries.tiles + tile * width, lanes, scores, lanes, count, width,
                      lanes / LANES, false, &episode_.lookahead, factors_, biases_});
        } else {
            score_few(queries);
        }
        if (!episode_.problem.leave_out_self) return;
        for (Index i = 0; i < count; ++i) {
            const Index lane = rows[i] - queries.range.begin - tile;
            if (lane >= 0 && lane < queries.tile_queries(tile)) scores[i * lanes + lane] = -INF;
        }
    }

  private:
    const Episode& episode_;
    const float scale_;
    float factors_[BLOCK_ROWS], biases_[BLOCK_ROWS];  // a score is factor · product + bias

    __attribute__((noinline)) void read(Range some) {
        const Episode& e = episode_;
        const Index width = e.width, stride = e.support.row_stride, classes = e.problem.classes, pitch = e.pitch;
        const Index ahead = std::max<Index>(AH / width, 2), *order = e.order;
        float squares[BLOCK_ROWS], *copies = values;
        Index kept = 0;
        e.support.typed([&](auto* data) {
            for (Index at = some.begin; at < some.end; ++at) {
                if (at + ahead < e.length)
                    prefetch_row(data + (order ? order[at + ahead] : at + ahead) * stride, width);
                const Index row = order ? order[at] : at, label = e.labels[row];
                if (label < 0) continue;
                if (classes && label >= classes) {
                    e.out_of_range = true;
                    continue;
                }
                rows[kept] = row, labels[kept] = label;
                squares[kept] = copy_row(data + row * stride, e.support_centre, width, copies + kept * pitch);
                ++kept;
            }
        });
        count = kept;
        const bool is_distance = e.problem.metric == Metric::sqeuclidean;
        for (Index i = 0; i < kept; ++i) {
            if (e.problem.metric == Metric::cosine) norms[i] = Norm::of(copies + i * pitch, width, squares[i]);
            factors_[i] = is_distance ? 2 * scale_ : scale_ * norms[i].inverse;
            biases_[i] = is_distance ? -scale_ * squares[i] : 0;
        }
    }

    __attribute__((noinline)) void score_few(const Queries& queries) {
        const Index pitch = episode_.pitch, width = episode_.width, few = queries.range.size();
        const float *support = values, *query = queries.rows;
        for (Index i = 0, end = count; i < end; ++i) {
            Floats products = {};
            for (Index q = few - 1; q >= 0; --q)
                products = first_lanes(q + 1) ? splat(dot(support + i * pitch, query + q * pitch, width)) : products;
            store(scores + i * LANES, products * factors_[i] + biases_[i]);
        }
    }
};

// How a pass that keeps `slots` values for each query is cut into tasks: groups of queries × splits of the walk.
// The splits depend on the shape alone, since merging them rounds. The groups change no result.
struct Plan {
    Index queries, length, splits, groups, threads;

    Plan(const Episode& episode, Index slots)
        : queries(episode.queries), length(episode.length), threads(episode.scoring_threads(1)) {
        constexpr Index MAX_TASKS = 64, SPLIT_VALUES = 1 << 17, CACHED_VALUES = 1 << 17, MAX_SLOTS = 1 << 19;
        const Index split_rows = std::max({SPLIT_VALUES / episode.width, 16 * slots, 8 * BLOCK_ROWS});
        splits = std::max<Index>(std::min(MAX_TASKS / divide_up(queries, 64), length / split_rows), 1);
        const Index cached = std::clamp<Index>(CACHED_VALUES / episode.width / TILE * TILE, TILE, 512);
        const Index largest = std::min(cached, round_up(divide_up(MAX_SLOTS, slots), LANES));
        groups = round_up(divide_up(queries, largest), divide_up(threads, splits));
        groups = std::min(groups, divide_up(queries, LANES));
    }

    Range group(Index number) const { return part_of(queries, groups, number, LANES); }
    Range split(Index number) const { return part_of(length, splits, number, BLOCK_ROWS); }
};
