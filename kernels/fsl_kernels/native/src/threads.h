// Running tasks on several threads. No result may depend on which thread ran which task, or on how many there were.
#pragma once

#include <pthread.h>

#include <atomic>

#include "buffer.h"

// GOMP_parallel of the OpenMP runtime that PyTorch has loaded, since a second pool of threads would fight its own.
// It is null where there is none, and after a fork, which leaves that pool without its threads.
using OpenMpParallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
inline std::atomic<OpenMpParallel> openmp_parallel{nullptr};

// `work` is in multiply-adds. OpenMP gets all its threads or one: it would end those that a region left out.
inline Index threads_for(double work, Index threads) { return work < (openmp_parallel ? 6e5 : 2e7) ? 1 : threads; }

// Sets whether this thread flushes subnormal results to zero, while it lives. The weight of a distant row can be
// subnormal, and each product with one takes an Intel processor over a hundred cycles.
class FlushToZero {
  public:
#if defined(__x86_64__)
    explicit FlushToZero(bool is_on = true) { _mm_setcsr(_MM_MASK_MASK | (is_on ? _MM_FLUSH_ZERO_ON : 0)); }
    ~FlushToZero() { _mm_setcsr(before_); }

  private:
    const unsigned before_ = _mm_getcsr();
#else
    explicit FlushToZero(bool = true) {}
#endif
};

struct Range {
    Index begin, end;
    Index size() const { return end - begin; }
};

// One of `parts` nearly equal parts of `length`, cut at multiples of `step`.
inline Range part_of(Index length, Index parts, Index part, Index step = 1) {
    const Index steps = divide_up(length, step);
    return {std::min(divide_up(steps * part, parts) * step, length),
            std::min(divide_up(steps * (part + 1), parts) * step, length)};
}

inline void run_on_threads(Index threads, void (*work)(void*), void* shared) {
    // A new thread inherits the mode, and one of OpenMP's would keep it for PyTorch's operators.
    [[maybe_unused]] const FlushToZero mode(false);
    if (const OpenMpParallel openmp = openmp_parallel) return openmp(work, shared, static_cast<unsigned>(threads), 0);
    std::pair job{work, shared};
    const auto start = [](void* given) -> void* {
        const auto [function, argument] = *static_cast<decltype(job)*>(given);
        function(argument);
        return nullptr;
    };
    Buffer<pthread_t> others(threads);
    Index started = 0;
    while (started < threads - 1 && pthread_create(&others[started], nullptr, start, &job) == 0) ++started;
    work(shared);
    while (started > 0) pthread_join(others[--started], nullptr);
}

template <class Task>
void parallel_for(Index tasks, Index threads, const Task& task) {
    if (threads <= 1 || tasks <= 1) {
        for (Index number = 0; number < tasks; ++number) task(number);
        return;
    }
    std::atomic<Index> next{0};
    std::atomic<bool> out_of_memory{false};
    auto work = [&] {
        [[maybe_unused]] const FlushToZero mode;
        try {
            for (Index number; (number = next++) < tasks;) task(number);
        } catch (const std::bad_alloc&) {
            out_of_memory = true;
        }
    };
    run_on_threads(threads, [](void* given) { (*static_cast<decltype(work)*>(given))(); }, &work);
    if (out_of_memory) throw std::bad_alloc();
}

// For items that do not depend on each other, in enough ranges to even out the threads' loads.
template <class Task>
void parallel_ranges(Index length, Index threads, const Task& task) {
    const Index parts = std::min(length, threads > 1 ? 8 * threads : 1);
    parallel_for(parts, threads, [&](Index part) { task(part_of(length, parts, part)); });
}
