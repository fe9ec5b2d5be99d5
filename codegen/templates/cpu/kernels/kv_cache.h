// One layer's paged KV cache. Each page has, for each KV head, a tile of keys and then a tile of values.
//
// Attention sums over a tile's rows, with its columns in SIMD lanes.
// So keys are [dim][token] and values are [token][dim]. Latent attention has one tile for both, as [token][dim].
// A tile of a 16-bit type is exactly that array. A quantized tile (kv/types.h) packs each 32 rows of a column into BITS
// words, as [rows / 32][word][column]. Its scales follow, as [group][token].
#pragma once
#include "common/pages.h"
#include "cpu/pass.h"
#include "cpu/vector.h"
#include "kv/types.h"

// Saturates, because an infinite value times an attention weight of zero would be NaN.
LUCE_INLINE Uint16s to_finite_fp16(Floats x) { return to_fp16(max(min(x, splat(65504.f)), splat(-65504.f))); }

// Applies the Hadamard rotation of kv/types.h, or its inverse. It does nothing for an unquantized type.
template <class Type, int DIM, bool INVERSE = false>
void hadamard_head(float* head) {
    using Head = kv::Head<Type, DIM>;
    auto flip = [&] {
        for (int d = 0; d < DIM; d++) head[d] *= Head::flips_sign(d) ? -Head::HADAMARD_SCALE : Head::HADAMARD_SCALE;
    };
    if (!Type::QUANTIZED) return;
    if (!INVERSE) flip();
    UNROLL for (int distance = 1; distance < Head::HADAMARD_SIZE; distance *= 2)
        for (int first = 0; first < DIM; first += 2 * distance)
            for (int d = first; d < first + distance; d++) {
                float a = head[d], b = head[d + distance];
                head[d] = a + b;
                head[d + distance] = a - b;
            }
    if (INVERSE) flip();
}

template <class Type, int DIM, bool IS_KEY>
struct KvTile {
    using Head = kv::Head<Type, DIM>;
    static constexpr int COLUMNS = IS_KEY ? PAGE_TOKENS : DIM;
    static constexpr int BYTES = PAGE_TOKENS * Head::BYTES;
    uint8_t* bytes;

    // One token's head, encoded but not yet packed into the tile.
    struct Encoded {
        uint16_t codes[DIM], scales[round_up(Head::GROUPS, LANES)];
    };

    // This overwrites `head`. Two threads must not write to one tile at once, because tokens may share words.
    void write(int token, float* head) const { put(token, encode(head)); }

    Encoded get(int token) const {
        Encoded encoded;
        for (int d = 0; d < DIM; d++) encoded.codes[d] = IS_KEY ? code_at(d, token) : code_at(token, d);
        if constexpr (Type::QUANTIZED)
            for (int group = 0; group < Head::GROUPS; group++) encoded.scales[group] = scales(group)[token];
        return encoded;
    }

    void put(int token, const Encoded& encoded) const {
        for (int d = 0; d < DIM; d++) set_code(IS_KEY ? d : token, IS_KEY ? token : d, encoded.codes[d]);
        if constexpr (Type::QUANTIZED)
            for (int group = 0; group < Head::GROUPS; group++) scales(group)[token] = encoded.scales[group];
    }

    // Calls visit(row, vectors) for each of the first `count` rows, with VECTORS fp32 vectors from column `first` on.
    // It prefetches `next_tile` as it goes.
    template <int VECTORS, class Visit>
    LUCE_INLINE void for_each_row(int first, int count, const uint8_t* next_tile, Visit visit) const {
        if constexpr (Type::QUANTIZED) return for_each_quantized_row<VECTORS>(first, count, next_tile, visit);
        else
            for (int row = 0; row < count; row++) {
                Floats vectors[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    Uint16s bits = load_in_order<Uint16s>(bytes + 2 * (row * COLUMNS + first + v * LANES));
                    vectors[v] = Type::IS_BF16 ? Floats(widen(bits) << 16) : from_fp16(bits);
                }
                prefetch<VECTORS * sizeof(Uint16s)>(next_tile + 2 * (row * COLUMNS + first));
                visit(row, vectors);
            }
    }

private:
    uint16_t* scales(int group) const {
        return reinterpret_cast<uint16_t*>(bytes + PAGE_TOKENS * Head::CODE_BYTES) + group * PAGE_TOKENS;
    }
    uint32_t* words(int row, int word) const {
        return reinterpret_cast<uint32_t*>(bytes) + (row / 32 * Type::BITS + word) * COLUMNS;
    }
    uint16_t& element(int row, int column) const { return reinterpret_cast<uint16_t*>(bytes)[row * COLUMNS + column]; }

    // Returns the word that has this row as one of its fields, for one column or for a vector of columns.
    template <class Word>
    LUCE_INLINE Word fields(int row, int column) const {
        auto stored = [&](int word) { return load<Word>(words(row, word) + column); };
        int word = row % 32 * Type::FIELD / 32;
        if constexpr (Type::TABLE)
            if (word == 3) return Type::gathered(stored(0), stored(1), stored(2));
        return stored(word);
    }

    int code_at(int row, int column) const {
        if constexpr (Type::QUANTIZED)
            return fields<uint32_t>(row, column) >> row * Type::FIELD % 32 & ((1 << Type::BITS) - 1);
        else return element(row, column);
    }

    LUCE_INLINE void set_code(int row, int column, uint32_t code) const {
        if constexpr (Type::QUANTIZED) {
            int word = row % 32 * Type::FIELD / 32;
            int shift = row * Type::FIELD % 32;
            uint32_t mask = ((1u << Type::BITS) - 1) << shift;
            uint32_t field = code << shift;
            auto merge = [&](int index, uint32_t where, uint32_t what) {
                words(row, index)[column] = (words(row, index)[column] & ~where) | what;
            };
            if (word < Type::BITS) return merge(word, mask, field);
            if constexpr (Type::TABLE)
                for (int index = 0; index < 3; index++)
                    merge(index, Type::spread(mask, index), Type::spread(field, index));
        } else {
            element(row, column) = code;
        }
    }

    static Encoded encode(float* head) {
        Encoded encoded;
        if constexpr (Type::QUANTIZED) {
            float group_scales[round_up(Head::GROUPS, LANES)] = {};
            hadamard_head<Type, DIM>(head);
            for (int g = 0; g < Head::GROUPS; g++)
                group_scales[g] = quantize_group(head + g * Head::GROUP, encoded.codes + g * Head::GROUP);
            for (int g = 0; g < Head::GROUPS; g += LANES)
                store(encoded.scales + g, to_finite_fp16(load<Floats>(group_scales + g)));
        } else {
            for (int d = 0; d < DIM; d += LANES)
                store(encoded.codes + d, Type::IS_BF16
                                             ? convert<Uint16s>(kv::BF16::rounded(load<Words>(head + d)) >> 16)
                                             : to_finite_fp16(load<Floats>(head + d)));
        }
        return encoded;
    }

    // Quantizes one group, and returns its scale.
    static float quantize_group(const float* values, uint16_t* codes) {
        float scale;
        if constexpr (Type::TABLE) scale = Type::scale(sum_of_squares<Head::GROUP>(values) / Head::GROUP);
        else
            scale = Type::scale(*std::min_element(values, values + Head::GROUP),
                                *std::max_element(values, values + Head::GROUP));
        float inverse = fabsf(scale) > 1e-30f ? 1 / scale : 0;
        for (int i = 0; i < Head::GROUP; i++) codes[i] = Type::code(values[i] * inverse);
        if constexpr (Type::TABLE) {
            int squares = 0;
            for (int i = 0; i < Head::GROUP; i++) squares += Type::level(codes[i]) * Type::level(codes[i]);
            return scale * Type::STDDEV * sqrtf(float(Head::GROUP) / squares);
        }
        return scale;
    }

    // Returns the level of each lane's top field, still shifted to the top of its word,
    // where it needs no sign extension.
    static LUCE_INLINE Floats top_levels(Words fields) {
        if constexpr (Type::TABLE) {
            // The other bytes look up entry 0.
            Vector<uint32_t, 4> table = {0, 0, Type::LOW_LEVELS ^ 0x80808080, Type::HIGH_LEVELS ^ 0x80808080};
            return convert<Floats>(Ints(lookup_bytes(table, (fields >> 4 & 0x07000000) | 0x08000000)));
        } else {
            return convert<Floats>(Ints((fields & ~0u << (32 - Type::BITS)) ^ 0x80000000));
        }
    }

    template <int VECTORS, class Visit>
    LUCE_INLINE void for_each_quantized_row(int first, int count, const uint8_t* next_tile, Visit visit) const {
        constexpr int FIELDS = 32 / Type::FIELD;
        constexpr float UNSHIFT = Type::BITS == 4 ? 0x1p-28f : 0x1p-24f;
        // A key's scale belongs to its column, and a value's to its row.
        float row_scales[VECTORS][PAGE_TOKENS];
        if constexpr (!IS_KEY)
            for (int v = 0; v < VECTORS; v++)
                for (int row = 0; row < PAGE_TOKENS; row += LANES)
                    store(row_scales[v] + row,
                          from_fp16(load<Uint16s>(scales((first + v * LANES) / Head::GROUP) + row)) * UNSHIFT);
        for (int start = 0; start < count; start += FIELDS) {
            Words packed[VECTORS];
            Floats column_scales[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) {
                packed[v] = fields<Words>(start, first + v * LANES);
                if constexpr (IS_KEY)
                    column_scales[v] =
                        from_fp16(load<Uint16s>(scales(start / Head::GROUP) + first + v * LANES)) * UNSHIFT;
            }
            // Each iteration prefetches an equal share of the next tile, regardless of its layout.
            constexpr int PREFETCH_SIZE = BYTES / (PAGE_TOKENS * DIM / (FIELDS * VECTORS * LANES));
            prefetch<PREFETCH_SIZE>(
                next_tile +
                (first / (VECTORS * LANES) * ((IS_KEY ? DIM : PAGE_TOKENS) / FIELDS) + start / FIELDS) * PREFETCH_SIZE);
            UNROLL for (int field = 0; field < FIELDS; field++) {
                if (!IS_KEY && start + field >= count) return;
                Floats vectors[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++)
                    vectors[v] = top_levels(packed[v] << (32 - (field + 1) * Type::FIELD)) *
                                 (IS_KEY ? column_scales[v] : splat(row_scales[v][start + field]));
                visit(start + field, vectors);
            }
        }
    }
};

// One KV head of one sequence. Shape gives KV_HEADS, DIM, RING_PAGES, LATENT_VALUE_DIM, Key and Value.
template <class Shape>
struct PagedHead {
    static constexpr bool IS_LATENT = Shape::LATENT_VALUE_DIM > 0;
    using Keys = KvTile<typename Shape::Key, Shape::DIM, !IS_LATENT>;
    using Values = KvTile<typename Shape::Value, Shape::DIM, false>;
    static constexpr size_t VALUES_OFFSET = IS_LATENT ? 0 : Keys::BYTES, BYTES = VALUES_OFFSET + Values::BYTES;

    uint8_t* first;
    const int32_t* pages;
    const luce_sequence& sequence;

    PagedHead(uint8_t* cache, const luce_batch& batch, const luce_sequence& sequence, int head)
        : first(cache + head * BYTES), pages(batch.pages), sequence(sequence) {}

    // These return the tiles that hold this cache index.
    Keys keys(int token) const {
        return {page_of<Shape::RING_PAGES, BYTES * Shape::KV_HEADS>(first, pages, sequence, token)};
    }
    Values values(int token) const { return {keys(token).bytes + VALUES_OFFSET}; }
};
