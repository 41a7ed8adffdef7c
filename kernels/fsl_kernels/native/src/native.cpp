// The functions that Python calls. This is the only translation unit, and it is built into one library
// for each instruction set. All results are contiguous float32 or int64, in memory that the caller has allocated.

#include "backward.h"
#include "nearest.h"
#include "selection.h"
#include "self_check.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

enum Status : int { DONE, OUT_OF_RANGE, OUT_OF_MEMORY, NO_STORAGE, WRONG };

template <class Body>
static Status guarded(Body body) {
    [[maybe_unused]] const FlushToZero mode;
    try {
        return body();
    } catch (const std::bad_alloc&) {
        return OUT_OF_MEMORY;
    }
}

// Python packs a function's own operands too, which is quicker than passing each.
template <class Operands, class Body>
static Status run(const void* packed_problem, const void* packed_operands, Body body) {
    Problem problem;
    Operands operands;
    std::memcpy(&problem, packed_problem, sizeof problem);
    std::memcpy(&operands, packed_operands, sizeof operands);
    if (!problem.query.data || !problem.support.data || !problem.labels.data) return NO_STORAGE;
    if (problem.reduction != Reduction::no_loss && !problem.targets.data) return NO_STORAGE;
    return guarded([&] { return body(problem, operands); });
}

EXPORT Status fsl_forward(const void* packed_problem, const void* packed) {
    struct Operands {
        float *result, *lse;
    };
    return run<Operands>(packed_problem, packed, [](const Problem& problem, Operands x) {
        return (problem.targets.data ? loss : log_probs)(problem, x.result, x.lse) ? OUT_OF_RANGE : DONE;
    });
}

EXPORT Status fsl_backward(const void* packed_problem, const void* packed) {
    struct Operands {
        const float *lse, *upstream;
        float *query, *support, *scale;
    };
    return run<Operands>(packed_problem, packed, [](const Problem& problem, Operands x) {
        if (!x.lse || !x.upstream) return NO_STORAGE;
        gradients(problem, x.lse, x.upstream, x.query, x.support, x.scale);
        return DONE;
    });
}

EXPORT Status fsl_nearest(const void* packed_problem, const void* packed) {
    struct Operands {
        const Index* order;
        Index k;
        float* scores;
        Index* indices;
    };
    return run<Operands>(packed_problem, packed, [](const Problem& problem, Operands x) {
        nearest(problem, x.order, x.k, x.scores, x.indices);
        return DONE;
    });
}

EXPORT Status fsl_centre(const void* packed_problem, const void* packed) {
    return run<float*>(packed_problem, packed, [](const Problem& problem, float* centres) {
        for_each_episode(problem, [&](Index number, Index) {
            find_centre(problem.support.of_episode(number), problem.labels.of_episode(number), problem.rows,
                        problem.width, centres + number * problem.width);
        });
        return DONE;
    });
}

// An episode with a label out of range gets means of NaN. For cosines, the rows count at unit length.
EXPORT Status fsl_prototypes(const void* packed_problem, const void* packed) {
    struct Operands {
        float* means;
        Index* counts;
    };
    return run<Operands>(packed_problem, packed, [](const Problem& problem, Operands x) {
        const Index classes = problem.classes, width = problem.width;
        const Buffer<float> origin(round_up(width, LANES), 0.0f);
        for_each_episode(problem, [&](Index number, Index threads) {
            Groups groups;
            groups.sort(problem.labels.of_episode(number), problem.rows, classes);
            float* means = x.means + number * classes * width;
            Lookahead none;
            class_means(problem.support.of_episode(number), width, groups, classes, origin, means,
                        threads_for(Episode::work(0, problem.rows, width), threads), none,
                        problem.metric == Metric::cosine);
            if (groups.out_of_range) std::fill_n(means, classes * width, NOT_A_NUMBER);
            for (Index label = 0; label < classes; ++label) x.counts[number * classes + label] = groups.count(label);
        });
        return DONE;
    });
}

EXPORT Status fsl_prototypes_gradient(const void* packed_problem, const void* packed) {
    struct Operands {
        const float* upstream;
        const Index* counts;
        float* gradient;
    };
    return run<Operands>(packed_problem, packed, [](const Problem& problem, Operands x) {
        if (!x.upstream) return NO_STORAGE;
        const Index classes = problem.classes, rows = problem.rows, width = problem.width;
        for_each_episode(problem, [&](Index number, Index threads) {
            const auto count = [&](Index label) { return x.counts[number * classes + label]; };
            spread_to_rows(x.upstream + number * classes * width, classes, count, problem.labels.of_episode(number),
                           rows, width, x.gradient + number * rows * width,
                           threads_for(Episode::work(0, rows, width), threads));
        });
        return DONE;
    });
}

EXPORT Status fsl_draw(const Index* starts, const Index* counts, Index draws, Index k, Index* indices, Index threads) {
    return guarded([&] { return draw_many(starts, counts, draws, k, indices, threads), DONE; });
}

EXPORT Status fsl_gather(const float* rows, Index count, Index width, const Index* indices, Index length, float* out,
                         Index threads) {
    return guarded([&] { return gather(rows, count, width, indices, length, out, threads) ? DONE : OUT_OF_RANGE; });
}

EXPORT Status fsl_row_maxima(const float* values, Index rows, Index columns, float* maxima, Index* indices,
                             Index threads) {
    return guarded([&] { return row_maxima(values, rows, columns, maxima, indices, threads), DONE; });
}

EXPORT Status fsl_self_check() {
    return guarded([] { return SelfCheck::passes() ? DONE : WRONG; });
}

EXPORT void fsl_use_openmp(OpenMpParallel parallel) { openmp_parallel = parallel; }

// Starts or stops counting scratch memory, and returns the most bytes that were held since the last call.
EXPORT Index fsl_meter_memory(int is_on) {
    memory_meter.is_on = is_on;
    return memory_meter.peak.exchange(0);
}
