// The functions that library.py calls. This is the only translation unit, and it is built into one library for each
// instruction set. All results are contiguous float32 or int64, in memory that the caller has allocated.

#include "backward.h"
#include "nearest.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

enum Status : int { DONE, OUT_OF_RANGE, OUT_OF_MEMORY, NO_STORAGE };

template <class Body>
static Status run(const void* packed, Body body) {
    Problem problem;
    std::memcpy(&problem, packed, sizeof problem);
    if (!problem.query.data || !problem.support.data || !problem.labels.data) return NO_STORAGE;
    [[maybe_unused]] const FlushToZero mode;
    try {
        return body(problem);
    } catch (const std::bad_alloc&) {
        return OUT_OF_MEMORY;
    }
}

EXPORT Status fsl_forward(const void* packed, float* result, float* lse) {
    return run(packed, [&](const Problem& problem) {
        return (problem.targets.data ? loss : log_probs)(problem, result, lse) ? OUT_OF_RANGE : DONE;
    });
}

EXPORT Status fsl_backward(const void* packed, const float* lse, const float* upstream, float* query, float* support,
                           float* scale) {
    if (!lse || !upstream) return NO_STORAGE;
    return run(packed, [&](const Problem& problem) { return gradients(problem, lse, upstream, query, support, scale), DONE; });
}

EXPORT Status fsl_nearest(const void* packed, const Index* order, Index k, float* scores, Index* indices) {
    return run(packed, [&](const Problem& problem) { return nearest(problem, order, k, scores, indices), DONE; });
}

EXPORT Status fsl_centre(const void* packed, float* centres) {
    return run(packed, [&](const Problem& problem) {
        for_each_episode(problem, [&](Index number, Index) {
            find_centre(problem.support.of_episode(number), problem.labels.of_episode(number), problem.rows,
                        problem.width, centres + number * problem.width);
        });
        return DONE;
    });
}

// An episode with a label out of range gets means of NaN.
EXPORT Status fsl_prototypes(const void* packed, float* means, Index* counts) {
    return run(packed, [&](const Problem& problem) {
        const Index classes = problem.classes, width = problem.width;
        const Buffer<float> origin(round_up(width, LANES), 0.0f);
        for_each_episode(problem, [&](Index number, Index threads) {
            Groups groups;
            groups.sort(problem.labels.of_episode(number), problem.rows, classes);
            float* own = means + number * classes * width;
            class_means(problem.support.of_episode(number), width, groups, classes, origin, own,
                        threads_for(Episode::work(0, problem.rows, width), threads));
            if (groups.out_of_range) std::fill_n(own, classes * width, NOT_A_NUMBER);
            for (Index label = 0; label < classes; ++label) counts[number * classes + label] = groups.count(label);
        });
        return DONE;
    });
}

// The problem's support set is the gradient that is written.
EXPORT Status fsl_prototypes_gradient(const void* packed, const float* upstream, const Index* counts, float* gradient) {
    if (!upstream) return NO_STORAGE;
    return run(packed, [&](const Problem& problem) {
        const Index classes = problem.classes, rows = problem.rows, width = problem.width;
        for_each_episode(problem, [&](Index number, Index threads) {
            const auto count = [&](Index label) { return counts[number * classes + label]; };
            spread_to_rows(upstream + number * classes * width, classes, count, problem.labels.of_episode(number), rows,
                           width, gradient + number * rows * width, threads_for(Episode::work(0, rows, width), threads));
        });
        return DONE;
    });
}

EXPORT void fsl_use_openmp(OpenMpParallel parallel) { openmp_parallel = parallel; }

// Starts or stops counting scratch memory, and returns the most bytes that were held since the last call.
EXPORT Index fsl_meter_memory(int is_on) {
    memory_meter.is_on = is_on;
    return memory_meter.peak.exchange(0);
}
