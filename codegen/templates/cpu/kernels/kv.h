// One layer's cache: for each page and KV head, a sheet of keys and then a sheet of values.
//
// Attention sums down a sheet's rows with its columns in lanes, so keys are [dim][token] and values [token][dim].
// A sheet of 16-bit numbers is just that. A quantized one (kv/types.h) packs each 32 rows of a column into BITS words,
// as [rows / 32][word][column], and has its scales after them, as [group][token].
#pragma once
#include "common/pages.h"
#include "cpu/pass.h"
#include "cpu/vector.h"
#include "kv/types.h"

// Saturates, since an infinite value would turn a weight of zero into NaN.
LUCE_INLINE Halves to_finite_halves(Floats x) { return to_halves(max(min(x, splat(65504.f)), splat(-65504.f))); }

// The turn of kv/types.h, or its inverse. It leaves a head of another type alone.
template <class Type, int DIM, bool BACK = false>
void turn_head(float* head) {
    using Head = kv::Head<Type, DIM>;
    auto flip = [&] {
        for (int d = 0; d < DIM; d++) head[d] *= Head::flips(d) ? -Head::TURN_SCALE : Head::TURN_SCALE;
    };
    if (!Type::QUANTIZED) return;
    if (!BACK) flip();
    UNROLL for (int apart = 1; apart < Head::TURN; apart *= 2)
        for (int first = 0; first < DIM; first += 2 * apart)
            for (int d = first; d < first + apart; d++) {
                float a = head[d], b = head[d + apart];
                head[d] = a + b, head[d + apart] = a - b;
            }
    if (BACK) flip();
}

template <class Type, int DIM, bool KEYS>
struct Sheet {
    using Head = kv::Head<Type, DIM>;
    static constexpr int COLUMNS = KEYS ? PAGE_TOKENS : DIM, BYTES = PAGE_TOKENS * Head::BYTES;
    uint8_t* bytes;

    // One token's head, between the floats and the sheet.
    struct Coded {
        uint16_t codes[DIM], scales[round_up(Head::GROUPS, LANES)];
    };

    // Spoils `head`. Two threads must not write to one sheet at once, as tokens may share words.
    void write(int token, float* head) const { put(token, coded(head)); }

    Coded get(int token) const {
        Coded coded;
        for (int d = 0; d < DIM; d++) coded.codes[d] = KEYS ? code_at(d, token) : code_at(token, d);
        if constexpr (Type::QUANTIZED)
            for (int group = 0; group < Head::GROUPS; group++) coded.scales[group] = scales(group)[token];
        return coded;
    }

    void put(int token, const Coded& coded) const {
        for (int d = 0; d < DIM; d++) set_code(KEYS ? d : token, KEYS ? token : d, coded.codes[d]);
        if constexpr (Type::QUANTIZED)
            for (int group = 0; group < Head::GROUPS; group++) scales(group)[token] = coded.scales[group];
    }

    // Calls visit(row, vectors) for each of the first `count` rows, with VECTORS vectors from column `first` on.
    // `ahead` is the sheet that will be read next.
    template <int VECTORS, class Visit>
    LUCE_INLINE void each_row(int first, int count, const uint8_t* ahead, Visit visit) const {
        if constexpr (Type::QUANTIZED) return each_quantized_row<VECTORS>(first, count, ahead, visit);
        else
            for (int row = 0; row < count; row++) {
                Floats vectors[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    Halves halves = load_in_order<Halves>(bytes + 2 * (row * COLUMNS + first + v * LANES));
                    vectors[v] = Type::BRAIN ? Floats(widen(halves) << 16) : from_halves(halves);
                }
                prefetch<VECTORS * sizeof(Halves)>(ahead + 2 * (row * COLUMNS + first));
                visit(row, vectors);
            }
    }

private:
    uint16_t* scales(int group) const { return reinterpret_cast<uint16_t*>(bytes + PAGE_TOKENS * Head::CODE_BYTES) + group * PAGE_TOKENS; }
    uint32_t* words(int row, int word) const { return reinterpret_cast<uint32_t*>(bytes) + (row / 32 * Type::BITS + word) * COLUMNS; }
    uint16_t& half(int row, int column) const { return reinterpret_cast<uint16_t*>(bytes)[row * COLUMNS + column]; }

    // The word that has this row among its fields, for one column or for a vector of them.
    template <class Word>
    LUCE_INLINE Word fields(int row, int column) const {
        auto stored = [&](int word) { return load<Word>(words(row, word) + column); };
        int word = row % 32 * Type::FIELD / 32;
        if constexpr (Type::TABLE)
            if (word == 3) return Type::gathered(stored(0), stored(1), stored(2));
        return stored(word);
    }

    int code_at(int row, int column) const {
        if constexpr (Type::QUANTIZED) return fields<uint32_t>(row, column) >> row * Type::FIELD % 32 & ((1 << Type::BITS) - 1);
        else return half(row, column);
    }

    LUCE_INLINE void set_code(int row, int column, uint32_t code) const {
        if constexpr (Type::QUANTIZED) {
            int word = row % 32 * Type::FIELD / 32, shift = row * Type::FIELD % 32;
            uint32_t mask = ((1u << Type::BITS) - 1) << shift, field = code << shift;
            auto merge = [&](int index, uint32_t where, uint32_t what) { words(row, index)[column] = (words(row, index)[column] & ~where) | what; };
            if (word < Type::BITS) return merge(word, mask, field);
            if constexpr (Type::TABLE)
                for (int index = 0; index < 3; index++) merge(index, Type::spread(mask, index), Type::spread(field, index));
        } else {
            half(row, column) = code;
        }
    }

    static Coded coded(float* head) {
        Coded coded;
        if constexpr (Type::QUANTIZED) {
            float group_scales[round_up(Head::GROUPS, LANES)] = {};
            turn_head<Type, DIM>(head);
            for (int g = 0; g < Head::GROUPS; g++) group_scales[g] = code_group(head + g * Head::GROUP, coded.codes + g * Head::GROUP);
            for (int g = 0; g < Head::GROUPS; g += LANES) store(coded.scales + g, to_finite_halves(load<Floats>(group_scales + g)));
        } else {
            for (int d = 0; d < DIM; d += LANES)
                store(coded.codes + d, Type::BRAIN ? convert<Halves>(kv::BF16::rounded(load<Words>(head + d)) >> 16) : to_finite_halves(load<Floats>(head + d)));
        }
        return coded;
    }

    // Returns the scale.
    static float code_group(const float* values, uint16_t* codes) {
        float step;
        if constexpr (Type::TABLE) step = Type::step(sum_of_squares<Head::GROUP>(values) / Head::GROUP);
        else step = Type::step(*std::min_element(values, values + Head::GROUP), *std::max_element(values, values + Head::GROUP));
        float inverse = fabsf(step) > 1e-30f ? 1 / step : 0;
        for (int i = 0; i < Head::GROUP; i++) codes[i] = Type::code(values[i] * inverse);
        if constexpr (Type::TABLE) {
            int squares = 0;
            for (int i = 0; i < Head::GROUP; i++) squares += Type::level(codes[i]) * Type::level(codes[i]);
            return step * Type::UNIT * sqrtf(float(Head::GROUP) / squares);
        }
        return step;
    }

    // The level of each lane's highest field, times 2^(32 - WIDTH). Left there, it needs no extension of its sign.
    static LUCE_INLINE Floats top_levels(Words fields) {
        if constexpr (Type::TABLE) {
            // The other bytes look up entry 0.
            Vector<uint32_t, 4> table = {0, 0, Type::LOW_LEVELS ^ 0x80808080, Type::HIGH_LEVELS ^ 0x80808080};
            return convert<Floats>(Ints(look_up(table, (fields >> 4 & 0x07000000) | 0x08000000)));
        } else {
            return convert<Floats>(Ints((fields & ~0u << (32 - Type::BITS)) ^ 0x80000000));
        }
    }

    template <int VECTORS, class Visit>
    LUCE_INLINE void each_quantized_row(int first, int count, const uint8_t* ahead, Visit visit) const {
        constexpr int FIELDS = 32 / Type::FIELD;
        constexpr float UNSHIFT = Type::BITS == 4 ? 0x1p-28f : 0x1p-24f;
        // A key's scale belongs to its column, and a value's to its row.
        float row_scales[VECTORS][PAGE_TOKENS];
        if constexpr (!KEYS)
            for (int v = 0; v < VECTORS; v++)
                for (int row = 0; row < PAGE_TOKENS; row += LANES)
                    store(row_scales[v] + row, from_halves(load<Halves>(scales((first + v * LANES) / Head::GROUP) + row)) * UNSHIFT);
        for (int start = 0; start < count; start += FIELDS) {
            Words held[VECTORS];
            Floats column_scales[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) {
                held[v] = fields<Words>(start, first + v * LANES);
                if constexpr (KEYS) column_scales[v] = from_halves(load<Halves>(scales(start / Head::GROUP) + first + v * LANES)) * UNSHIFT;
            }
            // The sheet ahead is fetched in equal shares, whatever they hold.
            constexpr int SHARE = BYTES / (PAGE_TOKENS * DIM / (FIELDS * VECTORS * LANES));
            prefetch<SHARE>(ahead + (first / (VECTORS * LANES) * ((KEYS ? DIM : PAGE_TOKENS) / FIELDS) + start / FIELDS) * SHARE);
            UNROLL for (int field = 0; field < FIELDS; field++) {
                if (!KEYS && start + field >= count) return;
                Floats vectors[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++)
                    vectors[v] = top_levels(held[v] << (32 - (field + 1) * Type::FIELD)) * (KEYS ? column_scales[v] : splat(row_scales[v][start + field]));
                visit(start + field, vectors);
            }
        }
    }
};

// One KV head of one sequence. Shape gives KV_HEADS, DIM, Key and Value.
template <class Shape>
struct PagedHead {
    using Keys = Sheet<typename Shape::Key, Shape::DIM, true>;
    using Values = Sheet<typename Shape::Value, Shape::DIM, false>;
    static constexpr size_t BYTES = Keys::BYTES + Values::BYTES;

    uint8_t* first;
    const int32_t* pages;
    const luce_sequence& sequence;

    PagedHead(uint8_t* cache, const luce_batch& batch, const luce_sequence& sequence, int head)
        : first(cache + head * BYTES), pages(batch.pages), sequence(sequence) {}

    // The sheets that hold this token.
    Keys keys(int token) const { return {first + page_of<Shape::RING>(pages, sequence, token) * BYTES * Shape::KV_HEADS}; }
    Values values(int token) const { return {keys(token).bytes + Keys::BYTES}; }
};

// Moves the keys and values of each path to where a chain would have put them.
template <class Shape>
void commit_attention(const Pass& pass, uint8_t* cache) {
    pass.pool.run(pass.batch.sequence_count * Shape::KV_HEADS, [&](int task, int) {
        const luce_sequence& sequence = pass.batch.sequences[task / Shape::KV_HEADS];
        PagedHead<Shape> head(cache, pass.batch, sequence, task % Shape::KV_HEADS);
        for (int depth = 0; depth < sequence.rows; depth++) {
            int from = sequence.cached + pass.batch.rows[sequence.first_row + depth].node, to = sequence.cached + depth;
            if (from == to) continue;
            head.keys(to).put(to % PAGE_TOKENS, head.keys(from).get(from % PAGE_TOKENS));
            head.values(to).put(to % PAGE_TOKENS, head.values(from).get(from % PAGE_TOKENS));
        }
    });
}
