// Asking for memory before it is needed.
#pragma once

#include "simd.h"

#ifndef LOC
#define LOC 2
#endif
#ifndef PL
#define PL 48
#endif
constexpr Index CACHE_LINE = 64;

template <class Value>
INLINE void prefetch_row(const Value* row, Index width) {
    constexpr Index LINE = CACHE_LINE / sizeof(Value), ENOUGH = 16 * LINE;  // the processor finds the rest itself
    for (Index d = 0; d < std::min(width, ENOUGH); d += LINE) __builtin_prefetch(row + d);
}

// Fetches the next episode, a few lines at a time between pieces of arithmetic. A small episode takes as long to read
// as to compute, and a burst of requests would only wait for the memory like any load.
class Lookahead {
  public:
    void add(const void* begin, Index bytes) {
        spans_[count_++] = {static_cast<const char*>(begin), static_cast<const char*>(begin) + bytes};
    }

    INLINE void advance(Index lines) {
        if (!count_) return;
        auto [at, end] = spans_[count_ - 1];
        for (; lines > 0 && at < end; --lines, at += std::min<Index>(CACHE_LINE, end - at))
            __builtin_prefetch(at, 0, LOC);
        spans_[count_ - 1].first = at;
        count_ -= at == end;
    }

  private:
    std::pair<const char*, const char*> spans_[2];
    int count_ = 0;
};
