// Scratch memory.
#pragma once

#include <atomic>
#include <cstdlib>
#include <new>

#include "simd.h"

// PyTorch's profiler cannot see this memory, so the benchmarks ask for it here.
struct MemoryMeter {
    std::atomic<bool> is_on{false};
    std::atomic<Index> held{0}, peak{0};

    void add(Index bytes) {
        const Index now = held += bytes;
        for (Index seen = peak; now > seen && !peak.compare_exchange_weak(seen, now);) {
        }
    }
};
inline MemoryMeter memory_meter;

// `count` values that start on a cache line and are not initialised. With none, it is a null pointer.
template <class Value>
class Buffer {
  public:
    explicit Buffer(Index count = 0) { allocate(count); }
    Buffer(Index count, const Value& value) : Buffer(count) { std::fill_n(data_, count, value); }
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer() {
        if (metered_) memory_meter.add(-metered_);
        std::free(block_);
    }

    void allocate(Index count) {
        if (count == 0) return;
        std::size_t bytes;
        if (__builtin_mul_overflow(count, sizeof(Value), &bytes) || bytes > SIZE_MAX / 2) throw std::bad_alloc();
#if defined(__SANITIZE_ADDRESS__)  // no slack in which an overrun could hide
        if (posix_memalign(&block_, LINE, bytes)) throw std::bad_alloc();
#else  // several times as fast
        if (!(block_ = std::malloc(bytes + LINE))) throw std::bad_alloc();
#endif
        data_ = reinterpret_cast<Value*>((reinterpret_cast<std::uintptr_t>(block_) + LINE - 1) / LINE * LINE);
        if (memory_meter.is_on.load(std::memory_order_relaxed)) memory_meter.add(metered_ = static_cast<Index>(bytes));
    }

    operator Value*() const { return data_; }

  private:
    static constexpr std::size_t LINE = 64;
    void* block_ = nullptr;
    Value* data_ = nullptr;
    Index metered_ = 0;
};
