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
    // One loop's part of the range. It calls `next` once a step.
    struct Cursor {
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

    INLINE Cursor take(Index steps, Index bytes_per_step) {
        if (!count_) return {reinterpret_cast<std::uintptr_t>(this), 0};
        auto& [address, left] = spans_[count_ - 1];
        const Cursor cursor{address, std::uintptr_t(bytes_per_step)};
        address += std::uintptr_t(steps * bytes_per_step);
        count_ -= (left -= steps * bytes_per_step) <= 0;
        return cursor;
    }

    INLINE void fetch(Index lines) {
        if (!count_) return;
        Cursor cursor = take(lines, CACHE_LINE);
        for (Index line = 0; line < lines; ++line) cursor.next();
    }

  private:
    std::pair<std::uintptr_t, Index> spans_[2];
    int count_ = 0;
};
