// Grouping rows by class; the class means, and their gradient.
#pragma once

#include "lookahead.h"
#include "problem.h"
#include "threads.h"

// A stable counting sort of the row numbers, which leaves out padding and labels that are too large.
struct Groups {
    Buffer<Index> starts;  // [classes + 1]
    Buffer<Index> order;   // null if the rows are in order as they lie
    bool out_of_range = false;

    void sort(const Index* labels, Index rows, Index classes) {
        starts.allocate(classes + 2);
        std::fill_n(&starts[0], classes + 2, 0);
        bool in_order = true;
        for (Index row = 0, last = 0; row < rows; ++row) {
            const Index label = labels[row];
            in_order &= label >= last;
            last = label;
            if (label >= classes) out_of_range = true;
            else if (label >= 0) ++starts[label + 2];
        }
        for (Index label = 0; label < classes; ++label) starts[label + 2] += starts[label + 1];
        if (in_order && !out_of_range) {
            std::copy_n(starts + 2, classes, starts + 1);
            return;
        }
        order.allocate(starts[classes + 1] + 1);
        for (Index row = 0; row < rows; ++row)
            if (const Index label = labels[row]; label >= 0 && label < classes) order[starts[label + 1]++] = row;
    }

    Index row(Index position) const { return order ? order[position] : position; }
    Index count(Index label) const { return starts[label + 1] - starts[label]; }
};

// The sum of some rows, each times its weight if there are any, less the centre; in `VECTORS` vectors from `d` on.
template <int VECTORS, class Value>
INLINE void sum_rows(const Value* const* rows, const float* weights, Index count, Index d, Index width,
                     const float* centre, float factor, float* out) {
    const Index last = width - d - (VECTORS - 1) * LANES;
    Floats sums[VECTORS] = {};
    for (Index i = 0; i < count; ++i) {
        UNROLL
        for (int v = 0; v < VECTORS; ++v)
            sums[v] += load(rows[i] + d + v * LANES, v + 1 < VECTORS ? LANES : last) * (weights ? weights[i] : 1) -
                       load(centre + d + v * LANES);
    }
    UNROLL
    for (int v = 0; v < VECTORS; ++v) store(out + d + v * LANES, sums[v] * factor, v + 1 < VECTORS ? LANES : last);
}

// `means[c]` is the mean of class c less `centre`, and zero for an empty class. `centre` is padded to whole vectors.
inline void class_means(const Rows& rows, Index width, const Groups& groups, Index classes, const float* centre,
                        float* means, Index threads, Lookahead& lookahead, bool unit_length = false) {
    constexpr Index RUN = 32;  // a float32 sum of more rows would begin to lose digits
    parallel_ranges(classes, threads, [&](Range some) {
        Buffer<double> total;
        const auto sum_run = [&](Index first, Index count, float factor, float* out) {
            rows.typed([&](auto* data) {
                decltype(data) run[RUN];
                for (Index i = 0; i < count; ++i) run[i] = data + groups.row(first + i) * rows.row_stride;
                float weights[RUN];
                for (Index i = 0; unit_length && i < count; ++i) {
                    if (first + i + RUN < groups.starts[classes])
                        prefetch_row(data + groups.row(first + i + RUN) * rows.row_stride, width);
                    Floats squares = {};
                    for (Index d = 0; d < width; d += LANES)
                        squares += load(run[i] + d, width - d) * load(run[i] + d, width - d);
                    weights[i] = 1 / std::max(__builtin_sqrtf(sum_lanes(squares)), 1e-12f);  // as PyTorch's `normalize`
                }
                for (Index d = 0; d < width; d += 4 * LANES) {
                    lookahead.fetch(count * LANES / 8);
                    with_constant<4>(divide_up(width - d, LANES), [&](auto n) {
                        sum_rows<n.value>(run, unit_length ? weights : nullptr, count, d, width, centre, factor, out);
                    });
                }
            });
        };
        for (Index label = some.begin; label < some.end; ++label) {
            const Index begin = groups.starts[label], count = groups.count(label);
            float* mean = means + label * width;
            if (count <= RUN) {
                sum_run(begin, count, 1 / static_cast<float>(std::max<Index>(count, 1)), mean);
                continue;
            }
            if (!total) total.allocate(width);
            std::fill_n(&total[0], width, 0.0);
            for (Index done = 0; done < count; done += RUN) {
                sum_run(begin + done, std::min(RUN, count - done), 1, mean);
                for (Index d = 0; d < width; ++d) total[d] += mean[d];
            }
            const double weight = 1 / double(count);
            for (Index d = 0; d < width; ++d) mean[d] = static_cast<float>(total[d] * weight);
        }
    });
}

// Spreads each class mean's gradient over its rows. `count(label)` is the number of rows in that class.
template <class Count>
void spread_to_rows(const float* upstream, Index classes, Count count, const Index* labels, Index rows, Index width,
                    float* gradient, Index threads) {
    parallel_ranges(rows, threads, [&](Range some) {
        for (Index row = some.begin; row < some.end; ++row) {
            const Index label = labels[row];
            float* out = gradient + row * width;
            if (label < 0 || label >= classes) {
                std::fill_n(out, width, 0.0f);
                continue;
            }
            const float weight = 1.0f / static_cast<float>(count(label));
            for (Index d = 0; d < width; d += LANES)
                store(out + d, load(upstream + label * width + d, width - d) * weight, width - d);
        }
    });
}
