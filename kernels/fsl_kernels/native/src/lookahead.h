// Asking for memory before it is needed.
#pragma once

#include "simd.h"

constexpr Index CACHE_LINE = 64;

template <class Value>
INLINE void prefetch_row(const Value* row, Index width) {
    constexpr Index LINE = CACHE_LINE / sizeof(Value), ENOUGH = 16 * LINE;  // the processor finds the rest itself
    for (Index d = 0; d < std::min(width, ENOUGH); d += LINE) __builtin_prefetch(row + d);
}

// Fetches what will be read next, a line at a time between pieces of arithmetic. A burst of requests would wait for
// the memory like any load, and the arithmetic would then leave the memory idle.
class Lookahead {
  public:
    // A loop's share. It calls `next` once a step.
    struct Share {
        std::uintptr_t address, step;  // not a pointer, since it may pass the end

        INLINE void next() {
            __builtin_prefetch(reinterpret_cast<const void*>(address));
            address += step;
        }
    };

    bool is_empty() const { return count_ == 0; }
    void clear() { count_ = 0; }

    // At most two spans.
    void add(const void* begin, Index bytes) { spans_[count_++] = {reinterpret_cast<std::uintptr_t>(begin), bytes}; }

    INLINE Share take(Index steps, Index bytes_a_step) {
        if (!count_) return {reinterpret_cast<std::uintptr_t>(this), 0};
        auto& [address, left] = spans_[count_ - 1];
        const Share share{address, std::uintptr_t(bytes_a_step)};
        address += std::uintptr_t(steps * bytes_a_step);
        count_ -= (left -= steps * bytes_a_step) <= 0;
        return share;
    }

    INLINE void fetch(Index lines) {
        if (!count_) return;
        Share share = take(lines, CACHE_LINE);
        for (Index line = 0; line < lines; ++line) share.next();
    }

  private:
    std::pair<std::uintptr_t, Index> spans_[2];
    int count_ = 0;
};
