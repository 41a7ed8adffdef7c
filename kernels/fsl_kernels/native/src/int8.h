// A linear layer in 8 bits, for encoders. Each row has its own range, so no row's result depends on another.
//
// AVX2 multiplies unsigned by signed bytes into sums of 16 bits, and widening those costs as much again. So four
// products are summed before each widening, and the weights are scaled until no such sum can overflow. VNNI
// needs no such care, but takes the same weights, so that the results are the same with it and without.
#pragma once

#include <cmath>

#include "threads.h"

// The weights lie as [outputs / PANEL][inputs / 4][PANEL][4]. Both sizes of a layer are multiples of INT8_STEP.
constexpr Index PANEL = 16, INT8_STEP = 32;

// Each lane's eight products, summed.
INLINE Ints dot_bytes(Ints values, Ints weights, Ints next_values, Ints next_weights) {
#if defined(__AVX512BW__)
    const __m512i sums = _mm512_add_epi16(_mm512_maddubs_epi16(__m512i(values), __m512i(weights)),
                                          _mm512_maddubs_epi16(__m512i(next_values), __m512i(next_weights)));
    return Ints(_mm512_madd_epi16(sums, _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
    const __m256i sums = _mm256_add_epi16(_mm256_maddubs_epi16(__m256i(values), __m256i(weights)),
                                          _mm256_maddubs_epi16(__m256i(next_values), __m256i(next_weights)));
    return Ints(_mm256_madd_epi16(sums, _mm256_set1_epi16(1)));
#else
    const auto product = [](Ints left, Ints right, int shift) {
        return (left >> shift & 255) * (Ints(Bits(right) << (24 - shift)) >> 24);
    };
    Ints sum = {};
    for (int shift = 0; shift < 32; shift += 8)
        sum += product(values, weights, shift) + product(next_values, next_weights, shift);
    return sum;
#endif
}

inline bool has_vnni() {
#if defined(__AVX512F__)
    return __builtin_cpu_supports("avx512vnni");
#else
    return false;
#endif
}

template <bool VNNI>
INLINE Ints add_products(Ints total, Ints values, Ints weights, Ints next_values, Ints next_weights) {
#if defined(__AVX512F__)
    if constexpr (VNNI) {  // in assembly, as the intrinsic would need a build of its own
        asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(values), "v"(weights));
        asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(next_values), "v"(next_weights));
        return total;
    }
#endif
    return total + dot_bytes(values, weights, next_values, next_weights);
}

// To the nearest whole number, of which the last byte is kept.
INLINE void store_bytes(std::uint8_t* to, Floats values) {
    const Bits rounded = Bits(values + 0x1.8p23f);
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC would move the bytes one by one
    const __m256i firsts = _mm256_shuffle_epi8(__m256i(rounded), _mm256_set1_epi32(0x0c080400));
    const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(firsts), _mm256_extracti128_si256(firsts, 1));
#else
    using Bytes = std::uint8_t __attribute__((vector_size(LANES)));
    const Bytes bytes = __builtin_convertvector(rounded, Bytes);
#endif
    std::memcpy(to, &bytes, LANES);
}

INLINE float largest_lane(Floats values) {
    float best = values[0];
    for (int lane = 1; lane < LANES; ++lane) best = std::max(best, values[lane]);
    return best;
}

// x · Φ(x), with erf within 2e-7 (Abramowitz and Stegun, 7.1.26).
INLINE Floats gelu(Floats x) {
    const Floats size = larger(x, -x), t = 1.0f / (1.0f + 0.2316419f * size);
    Floats series = splat(0.530702714f);
    for (float coefficient : {-0.726576014f, 0.710706871f, -0.142248368f, 0.127414796f})
        series = series * t + coefficient;
    return larger(Floats{}, x) - size * series * t * exp(-0.5f * x * x);
}

// The largest sum of like signs among weights whose products share 16 bits: two neighbours, and those four further on.
template <int... LANE>
INLINE float largest_share(const float* weights, Index inputs, std::integer_sequence<int, LANE...>) {
    constexpr Index RUN = std::max(LANES, 8);
    Floats peak = splat(1e-30f), check = {};
    for (Index i = 0; i < inputs; i += RUN) {
        const Floats first = load(weights + i), second = load(weights + i + RUN - LANES);
        const Floats further = LANES < 8 ? second : shuffle<((LANE ^ 4) % LANES)...>(first, first);
        for (float sign : {1.0f, -1.0f}) {
            const Floats two = larger(first * sign, Floats{}) + larger(further * sign, Floats{});
            peak = larger(two + shuffle<(LANE ^ 1)...>(two, two), peak);
        }
        check += first * 0.0f + second * 0.0f;
    }
    return largest_lane(peak) + sum_lanes(check);  // NaN, if a weight is not finite
}

// `sums` are of each output's rounded weights.
inline void pack_weights(const float* weights, Index outputs, Index inputs, std::uint8_t* packed, float* scales,
                         float* sums, Index threads) {
    parallel_ranges(outputs / PANEL, threads, [&](Range panels) {
        for (Index output = panels.begin * PANEL; output < panels.end * PANEL; ++output) {
            const float* own = weights + output * inputs;
            const float scale = largest_share(own, inputs, EachLane()) / 126;  // rounding adds at most 2
            std::uint8_t* to = packed + output / PANEL * PANEL * inputs + output % PANEL * 4;
            int sum = 0;
            for (Index i = 0; i < inputs; i += LANES) {
                std::uint8_t bytes[LANES];
                store_bytes(bytes, load(own + i) * (1 / scale));
                for (Index j = 0; j < LANES; j += 4) std::memcpy(to + (i + j) * PANEL, bytes + j, 4);
                for (std::uint8_t byte : bytes) sum += static_cast<std::int8_t>(byte);
            }
            scales[output] = scale, sums[output] = float(sum) * scale;
        }
    });
}

// A value is `low + step · byte`.
struct ByteRange {
    float low, step;
};

INLINE ByteRange quantise(const float* row, Index inputs, std::uint8_t* to) {
    Floats most = load(row), least = most, check = {};
    for (Index i = 0; i < inputs; i += LANES) {
        const Floats values = load(row + i);
        most = larger(values, most), least = smaller(values, least), check += values * 0.0f;
    }
    const float low = -largest_lane(-least), step = std::max((largest_lane(most) - low) / 255, 1e-30f);
    for (Index i = 0; i < inputs; i += LANES) store_bytes(to + i, (load(row + i) - low) * (1 / step));
    return {low + sum_lanes(check), step};
}

constexpr Index INT8_HEIGHT = LANES == 16 ? 8 : 4;  // rows in registers

// `bytes` is filled up to a multiple of INT8_HEIGHT rows.
template <bool VNNI>
inline void multiply_bytes(const std::uint8_t* bytes, const ByteRange* ranges, Index count, Index inputs,
                           const std::uint8_t* packed, const float* scales, const float* sums, const float* biases,
                           Index outputs, float* out) {
    for (Index column = 0; column < outputs; column += 2 * LANES) {
        const auto start = [&](Index at) { return packed + at / PANEL * PANEL * inputs + at % PANEL * 4; };
        const std::uint8_t *left = start(column), *right = start(column + LANES);
        for (Index first = 0; first < count; first += INT8_HEIGHT) {
            const std::uint8_t* values = bytes + first * inputs;
            Ints totals[INT8_HEIGHT][2] = {};
            for (Index i = 0; i < inputs; i += 8) {
                const auto weights = [&](const std::uint8_t* from, Index at) {
                    return load_as<Ints>(from + (i + at) * PANEL);
                };
                UNROLL
                for (Index row = 0; row < INT8_HEIGHT; ++row) {
                    const Ints four = Ints{} + load_as<std::int32_t>(values + row * inputs + i);
                    const Ints next = Ints{} + load_as<std::int32_t>(values + row * inputs + i + 4);
                    auto& [one, other] = totals[row];
                    one = add_products<VNNI>(one, four, weights(left, 0), next, weights(left, 4));
                    other = add_products<VNNI>(other, four, weights(right, 0), next, weights(right, 4));
                }
            }
            UNROLL
            for (Index row = 0; row < INT8_HEIGHT; ++row) {
                if (first + row >= count) break;
                const auto [low, step] = ranges[first + row];
                UNROLL
                for (Index half = 0; half < 2; ++half) {
                    const Index at = column + half * LANES;
                    const Floats total = __builtin_convertvector(totals[row][half], Floats) * load(scales + at);
                    store(out + (first + row) * outputs + at,
                          total * step + (load(sums + at) * low + load(biases + at)));
                }
            }
        }
    }
}

inline void int8_linear(const float* rows, Index count, Index inputs, const std::uint8_t* packed, const float* scales,
                        const float* sums, const float* biases, Index outputs, Index with_gelu, float* out,
                        Index threads) {
    constexpr Index BLOCK = 64;  // rows that share a pass over the weights
    const Index blocks = round_up(divide_up(count, BLOCK), threads);
    const auto multiply = has_vnni() ? multiply_bytes<true> : multiply_bytes<false>;
    parallel_for(blocks, threads, [&](Index block) {
        const Range some = part_of(count, blocks, block, INT8_HEIGHT);
        if (!some.size()) return;
        Buffer<std::uint8_t> bytes(round_up(some.size(), INT8_HEIGHT) * inputs, 0);
        Buffer<ByteRange> ranges(some.size());
        for (Index row = 0; row < some.size(); ++row)
            ranges[row] = quantise(rows + (some.begin + row) * inputs, inputs, bytes + row * inputs);
        multiply(bytes, ranges, some.size(), inputs, packed, scales, sums, biases, outputs, out + some.begin * outputs);
        for (Index i = some.begin * outputs; with_gelu && i < some.end * outputs; i += LANES)
            store(out + i, gelu(load(out + i)));
    });
}

// For the check on loading: whole numbers that span the bytes' ranges lose nothing to rounding.
inline bool int8_fails() {
    constexpr Index SIZE = INT8_STEP;
    float weights[SIZE * SIZE], row[SIZE], scales[SIZE], sums[SIZE], out[SIZE];
    std::uint8_t packed[SIZE * SIZE];
    for (Index i = 0; i < SIZE * SIZE; ++i)
        weights[i] = i % SIZE < 8 ? float(i % 8 == 1) * 126 : float(i * i % 61 - 30);
    for (Index i = 0; i < SIZE; ++i) row[i] = float(i < 2 ? 255 * i : i * 37 % 256) - 100;
    pack_weights(weights, SIZE, SIZE, packed, scales, sums, 1);
    int8_linear(row, 1, SIZE, packed, scales, sums, row, SIZE, 0, out, 1);
    for (Index output = 0; output < SIZE; ++output) {
        double truth = row[output];
        for (Index i = 0; i < SIZE; ++i) truth += row[i] * weights[output * SIZE + i];
        if (!(std::abs(out[output] - truth) < 0.5)) return true;
    }
    return false;
}
