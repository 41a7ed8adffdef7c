// Grouping rows by class; the class means, and their gradient.
#pragma once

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

template <class Value>
INLINE void prefetch_row(const Value* row, Index width) {
    constexpr Index LINE = 64 / sizeof(Value), ENOUGH = 16 * LINE;  // the processor finds the rest of a long row itself
    for (Index d = 0; d < std::min(width, ENOUGH); d += LINE) __builtin_prefetch(row + d);
}

// `means[c]` is the mean of class c less `centre`, and zero for an empty class. `centre` is padded to whole vectors.
inline void class_means(const Rows& rows, Index width, const Groups& groups, Index classes, const float* centre,
                        float* means, Index threads) {
    constexpr Index RUN = 32, AHEAD = 12;  // a float32 sum of more rows than a run would begin to lose digits
    const Index padded = round_up(width, LANES), length = groups.starts[classes];
    parallel_ranges(classes, threads, [&](Range some) {
        Buffer<float> sum(padded);
        Buffer<double> total(padded);
        for (Index label = some.begin; label < some.end; ++label) {
            const Index begin = groups.starts[label], end = groups.starts[label + 1];
            std::fill_n(&total[0], width, 0.0);
            for (Index first = begin; first < end; first += RUN) {
                rows.typed([&](auto* data) {
                    for (Index at = first; at < std::min(first + RUN, end); ++at) {
                        if (at + AHEAD < length) prefetch_row(data + groups.row(at + AHEAD) * rows.row_stride, width);
                        const auto* row = data + groups.row(at) * rows.row_stride;
                        for (Index d = 0; d < width; d += LANES) {
                            const Floats value = load(row + d, width - d) - load(centre + d);
                            store(sum + d, at == first ? value : load(sum + d) + value);
                        }
                    }
                });
                for (Index d = 0; d < width; ++d) total[d] += sum[d];
            }
            const double share = 1.0 / static_cast<double>(std::max<Index>(end - begin, 1));
            for (Index d = 0; d < width; ++d) means[label * width + d] = static_cast<float>(total[d] * share);
        }
    });
}

// Each row gets its share of its class mean's gradient. `count(label)` is the number of rows in that class.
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
            const float share = 1.0f / static_cast<float>(count(label));
            for (Index d = 0; d < width; d += LANES)
                store(out + d, load(upstream + label * width + d, width - d) * share, width - d);
        }
    });
}
