// The chunked form of the gated delta rule, which lets prefill use tensor cores, 16 tokens at a time.
//
// Let G(t) be the product of the decays up to token t of a chunk, and D(t, j) = G(t) / G(j). With S the state before
// the chunk, the tokens' updates U, their outputs o, and the state after the chunk are
//
//     U(t) = sum over j <= t of T(t, j) (v(j) - G(j) S^T k(j))
//     o(t) = G(t) S^T q(t) + sum over j <= t of P(t, j) U(j)        where P(t, j) = D(t, j) q(t).k(j)
//     S    = G(15) S + sum over j of D(15, j) k(j) U(j)^T
//
// T is the lower-triangular matrix of the WY representation. With e(t) a unit vector, its rows solve
//
//     T(t) = beta(t) (e(t) - sum over j < t of D(t, j) k(t).k(j) T(j))
//
// Only S depends on an earlier chunk. So delta_chunk_prepare.h computes T and P for all chunks in parallel, and the
// sequential delta_chunk_scan.h is left with GEMMs.
//
// For Mamba-2 this is the SSD algorithm. There is no T, and U is v itself: beta(j) becomes a factor of P(t, j) and of
// D(15, j), and the skip is added to P's diagonal. The heads of a group share their keys, their queries and q(t).k(j).
#pragma once
#include "gpu/tiles/delta.h"

constexpr int CHUNK_TOKENS = 16;

// The matrices below are fp16. Their strides are odd multiples of 16 bytes, which avoids bank conflicts.
template <int DIM>
struct alignas(16) ChunkVectors {
    static constexpr int STRIDE = 2 * DIM + 16;
    uint8_t keys[CHUNK_TOKENS * STRIDE], queries[CHUNK_TOKENS * STRIDE];
};

struct alignas(16) ChunkFactors {
    static constexpr int STRIDE = 2 * CHUNK_TOKENS + 16;
    uint8_t t[CHUNK_TOKENS * STRIDE], p[CHUNK_TOKENS * STRIDE];
    float decay_from_start[CHUNK_TOKENS], decay_to_end[CHUNK_TOKENS];  // G(t) and D(15, t)
};

// What the scan needs of one chunk, for CHUNK_HEADS consecutive value heads of one key head.
template <class Shape>
struct PreparedChunk {
    ChunkVectors<Shape::KEY_DIM> vectors;
    ChunkFactors factors[Shape::CHUNK_HEADS];
};

// The prepared chunks, as [value head / CHUNK_HEADS][chunk].
// A sequence's first chunk is computed from its first token alone, so no prefix sum is needed.
// The numbering leaves each chunked sequence one spare chunk, for its partial last one.
template <class Shape>
struct PreparedChunks {
    PreparedChunk<Shape>* all;

    static DEVICE int count(const luce_sequence& sequence) {
        return uses_chunked_form<Shape>(sequence) ? ceil_div(sequence.token_count, CHUNK_TOKENS) : 0;
    }
    static LUCE_INLINE constexpr int chunks_before(int token) {
        return token / CHUNK_TOKENS + token / Shape::CHUNKED_THRESHOLD;
    }
    static DEVICE int first(const luce_sequence& sequence) { return chunks_before(sequence.first_token); }
    static LUCE_INLINE constexpr int max_chunks(int tokens) {
        return tokens > Shape::CHUNKED_THRESHOLD ? chunks_before(tokens) : 0;
    }

    DEVICE PreparedChunk<Shape>* of(int head, int chunk) const {
        return all + head / Shape::CHUNK_HEADS * max_chunks(MAX_TOKENS) + chunk;
    }
};
