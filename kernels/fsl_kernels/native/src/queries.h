// Queries as the products take them.
#pragma once

#include "episode.h"
#include "rows.h"

constexpr Index FEW_QUERIES = LANES / 4;  // would leave the lanes empty, so the width lies in them instead

// Some of an episode's queries, centred or of unit length. An ignored one is zero.
class Queries {
  public:
    const Range range;
    const Index lanes;    // their number, rounded up to whole vectors
    Buffer<float> rows;   // [lanes, pitch] if they are kept
    Buffer<float> tiles;  // each is [width, its lanes]; none where the scores have been kept
    Buffer<float> inverse_norms;
    Buffer<std::int32_t> targets;  // as `code` gives them

    Queries(const Episode& episode, Range some, bool keep_rows, bool is_scored = true)
        : range(some),
          lanes(round_up(some.size(), LANES)),
          rows((keep_rows ? some.size() : std::min<Index>(some.size(), LANES)) * episode.pitch),
          tiles(is_scored && episode.queries > FEW_QUERIES ? lanes * episode.width : 0),
          inverse_norms(lanes) {
        for (Index first = 0; first < range.size(); first += LANES) {
            const Index count = std::min<Index>(LANES, range.size() - first), tile = first / TILE * TILE;
            float* copies = rows + (keep_rows ? first * episode.pitch : 0);
            copy(episode, first, count, copies);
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
        const Index width = episode.width, pitch = episode.pitch, stride = episode.query.row_stride;
        const Index start = range.begin + first, lines = divide_up(width, 32), *given = episode.targets;
        const float* centre = episode.centre;
        Floats squares[LANES];
        Lookahead::Cursor ahead = episode.lookahead.take(count * lines, CACHE_LINE);
        episode.query.typed([&](auto* data) {
            for (Index i = 0; i < count; ++i) {
                for (Index line = 0; line < lines; ++line) ahead.next();
                float* row = copies + i * pitch;
                if (given && given[start + i] < 0)
                    std::fill_n(row, round_up(width, LANES), 0.0f), squares[i] = Floats{};
                else squares[i] = copy_row(data + (start + i) * stride, centre, width, row);
            }
        });
        if (episode.problem.metric != Metric::cosine) return;
        float inverses[LANES], shrinks[LANES];
        measure_rows(copies, pitch, count, width, sum_each(squares, count), inverses, shrinks);
        store(inverse_norms + first, load(inverses) * load(shrinks));
        for (Index i = 0; i < count; ++i)
            for (Index d = 0; d < width; d += LANES)
                store(copies + i * pitch + d, load(copies + i * pitch + d) * inverses[i]);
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
