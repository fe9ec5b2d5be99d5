// A GEMM for one token, whose prologue runs the op before it: a residual add and RMSNorm, SwiGLU, or the like.
//
// Every block computes and quantizes the activations of its own split of K. That repeats work, but it saves a
// synchronization of the whole grid, which takes longer. The producer cannot be the previous GEMM's epilogue instead:
// it needs the sum of the split-K partials, and a scale for 256 columns that lie in several blocks.
//
// Layout: shared memory starts with the producer's, which the block's activations follow (ResidentActivations).
// Work: that of the GEMM. Its first block also stores whatever else the producer writes, such as the residual.
#pragma once
#include "gpu/op.h"

template <class Spec>
struct Prologue {
    using Producer = typename Spec::First;
    using Gemm = typename Spec::Second;
    using Operands = typename Spec::Operands;
    static constexpr int THREADS = Gemm::THREADS, SHARED_BYTES = Gemm::SHARED_BYTES;

    static LUCE_INLINE int items(const Counts& bound) { return Gemm::items(bound); }

    // The GEMM receives this in place of its wait().
    template <class Wait>
    struct Hook {
        const Pass& pass;
        const typename Producer::Operands& operands;
        bool is_first_block;
        Wait wait;

        DEVICE void operator()() const { wait(); }

        // `before_inputs` runs after the producer's own prefetch. It must call wait(), unless that has been called.
        template <class Resident, class BeforeInputs>
        DEVICE void fill(const Resident& activations, BeforeInputs before_inputs) const {
            static_assert(Producer::SHARED_BYTES <= Resident::OFFSET);
            const int first = activations.first_segment, end = activations.end_segment;
            auto emit = [&](int segment, const auto& values) {
                if (segment >= first && segment < end) activations.store(segment, values);
                if (Spec::HAS_OTHER_READERS && is_first_block) operands.out.store(pass, 0, segment, values);
            };
            Producer::template produce<Resident::MAX_SEGMENTS>(pass, operands, first, end, is_first_block,
                                                               before_inputs, emit);
        }
    };

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        Gemm::run(pass, operands.second, item, Hook<Wait>{pass, operands.first, item == 0, wait});
    }
};
