// The recurrence (delta_rule.h) over the tokens' records, for short chains, trees and commits.
//
// A chain writes back its recurrent state and conv state. A pending tree writes neither, and its commit replays a path
// from the tree log as a chain. For a chain that takes the chunked form (delta_chunks.h), this op updates only the conv
// state. The smallest passes run gpu/fused/conv_recurrence.h in its place.
//
// Layout: out is [token][VALUE_HEADS * VALUE_DIM] fp32. Records are copied to shared memory a window at a time.
// Work: see delta_rule.h.
#pragma once
#include "gpu/tiles/delta_rule.h"

template <class Spec>
struct DeltaRecurrent {
    using Shape = typename Spec::Shape;
    using Layer = LinearAttention<Shape>;
    using Record = DeltaInputs<Shape>;
    using Rule = DeltaRule<Spec>;
    using Source = typename Rule::Source;
    static constexpr int DIM = Shape::KEY_DIM;
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = sizeof(typename Rule::Shared);

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int items(const Counts& bound) { return bound.sequences * Rule::SEQUENCE_BLOCKS; }

    // The sequence's blocks divide the channels. A thread reads all of a channel's entries before it overwrites any.
    template <class RecordOf>
    static DEVICE void update_conv_state(const Operands& operands, const luce_sequence& sequence, int block,
                                         RecordOf record_of) {
        constexpr int LENGTH = ConvState<Shape>::LENGTH;
        for (int channel = block * THREADS + threadIdx.x; channel < Record::CHANNELS;
             channel += Rule::SEQUENCE_BLOCKS * THREADS) {
            float kept[LENGTH];
            UNROLL for (int age = 0; age < LENGTH; age++) {
                int i = sequence.token_count - LENGTH + age;
                const float* from =
                    i >= 0 ? record_of(i) + Record::RAW_OFFSET : operands.conv_state.of(sequence, LENGTH + i);
                kept[age] = i >= 0 || sequence.cached > 0 ? from[channel] : 0.f;
            }
            UNROLL for (int age = 0; age < LENGTH; age++) operands.conv_state.of(sequence, age)[channel] = kept[age];
        }
    }

    // One warp copies one token.
    static DEVICE void stage(typename Rule::StagedToken& token, const float* q, const Source& from) {
        constexpr int FLOATS = sizeof token / 4, GATES = FLOATS - 4;
        UNROLL for (int start = 0; start < FLOATS; start += 128) {
            int offset = start + 4 * lane_index();
            const float* source = offset < DIM       ? q + offset
                                  : offset < 2 * DIM ? from.k + (offset - DIM)
                                  : offset < GATES   ? from.v + (offset - 2 * DIM)
                                                     : reinterpret_cast<const float*>(from.gates);
            bool is_needed = offset < FLOATS && (offset >= DIM || !Spec::COMMIT);
            if (is_needed) async_copy_16(reinterpret_cast<float*>(&token) + offset, source);
        }
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        if (item >= items(pass.counts())) return wait();
        auto& shared = *reinterpret_cast<typename Rule::Shared*>(shared_memory());
        Rule rule(pass, item, shared);
        const luce_sequence& sequence = rule.sequence;
        const bool is_chunked = uses_chunked_form<Shape>(sequence);
        if (!is_chunked) rule.prefetch(pass, operands.states);
        wait();

        auto record_of = [&](int i) {
            int node = Spec::COMMIT ? pass.tokens[sequence.first_token + i].node : i;
            return operands.records.of(sequence) + size_t(node) * Record::FLOATS;
        };
        auto source_of = [&](int i) {
            const float* record = record_of(i);
            return Source{record + Layer::KEYS_OFFSET + rule.key_head * DIM,
                          record + Layer::VALUES_OFFSET + rule.block * Rule::BLOCK_COLUMNS,
                          reinterpret_cast<const Gates*>(record + Record::GATES_OFFSET) + rule.head};
        };
        if (is_chunked) return update_conv_state(operands, sequence, rule.block, record_of);
        for (int first = 0; first < sequence.token_count; first += Rule::WINDOW) {
            const int count = min(Rule::WINDOW, sequence.token_count - first);
            if (first > 0) __syncthreads();  // every warp is done with the previous window
            for (int i = warp_index(); i < count; i += Spec::WARPS)
                stage(shared.window[i], record_of(first + i) + Layer::QUERIES_OFFSET + rule.key_head * DIM,
                      source_of(first + i));
            async_commit_group();
            if (first == 0 && !rule.is_tree) update_conv_state(operands, sequence, rule.block, record_of);
            async_wait_group<0>();
            __syncthreads();
            if constexpr (!Spec::COMMIT) {
                using Values = Pack<float, DIM / 32>;
                for (int i = warp_index(); i < count; i += Spec::WARPS) {
                    auto& token = shared.window[i];
                    const int channel = DIM / 32 * lane_index();
                    const Values k = Values::load(token.k + channel), q = Values::load(token.q + channel);
                    // Only the lane that rewrites the gates reads them, so the warp needs no barrier in between.
                    const float diagonal = Rule::diagonal(lane_index() == 0 ? Gates(token.gates) : Gates{}, k, q);
                    if (lane_index() == 0) token.gates.diagonal = diagonal;
                }
                __syncthreads();
            }
            rule.run_window(first, first + count, operands.out, source_of);
        }
        if (!rule.is_tree) rule.store_state(operands.states);
    }
};
