// Adapts a portable op (common/work.h) to the GPU op contract (op.h).
// A thread group is a thread block. It reduces with shuffles within a warp, and through shared memory across warps.
#pragma once
#include <type_traits>

#include "gpu/float16.h"
#include "gpu/rotary.h"
#include "gpu/tiles/split_k.h"

#define GROUP_FUNCTION DEVICE
#define INDEX_SCORER "gpu/tiles/index_scorer.h"

template <class Shared, int WARPS>
struct ThreadGroup {
    const Pass& pass;
    BatchView batch;
    Shared& shared;
    uint64_t* warp_results;  // one for each warp

    template <class Visit>
    DEVICE void for_each(int count, Visit visit) const {
        _Pragma("unroll 4") for (int i = threadIdx.x; i < count; i += 32 * WARPS) visit(i);
    }

    template <int COUNT, class Visit>
    DEVICE void for_each(Visit visit) const {
        UNROLL for (int first = 0; first < COUNT; first += 32 * WARPS)
            if (first + 32 * WARPS <= COUNT || first + int(threadIdx.x) < COUNT) visit(first + int(threadIdx.x));
    }

    template <class Visit>
    DEVICE void for_each_summand(int count, Visit visit) const {
        constexpr int THREADS = 32 * (WARPS < 4 ? WARPS : 4);
        if (WARPS > 4 && threadIdx.x >= THREADS) return;
        _Pragma("unroll 4") for (int i = threadIdx.x; i < count; i += THREADS) visit(i);
    }

    DEVICE bool is_leader() const { return threadIdx.x == 0; }
    DEVICE void sync() const { __syncthreads(); }
    DEVICE int atomic_increment(int32_t& counter) const { return atomicAdd(&counter, 1); }
    DEVICE void shared_max(uint32_t& word, uint32_t value) const { atomicMax(&word, value); }

    template <class T>
    DEVICE T reduce_sum(T value) const {
        return reduce(value, [](T a, T b) { return a + b; });
    }
    template <class T>
    DEVICE T reduce_max(T value) const {
        return reduce(value, [](T a, T b) { return maximum(a, b); });
    }

private:
    template <class T>
    static DEVICE T shuffle(T value, int mask) {
        if constexpr (sizeof(T) == 4) return shuffle_xor(value, mask);
        else return shuffle_xor_64(value, mask);
    }

    template <class T, class Combine>
    DEVICE T reduce(T value, Combine combine) const {
        UNROLL for (int mask = 1; mask < 32; mask *= 2) value = combine(value, shuffle(value, mask));
        if constexpr (WARPS > 1) {
            T* results = reinterpret_cast<T*>(warp_results);
            __syncthreads();  // every thread has read the previous reduction
            if (lane_index() == 0) results[warp_index()] = value;
            __syncthreads();
            value = results[0];
            UNROLL for (int warp = 1; warp < WARPS; warp++) value = combine(value, results[warp]);
        }
        return value;
    }
};

template <class Layout>
struct Input {
    Partials<Layout> partials;

    template <class ThreadGroup>
    DEVICE float at(const ThreadGroup& group, int token, int column) const {
        return partials.template load<1>(group.pass, token, buffer_column<Layout>(column))[0];
    }
};

template <class Op, class Spec>
struct PortableOp {
    using Operands = typename Op::Operands;
    using Shared = typename Op::Shared;
    static constexpr int REDUCTION_BYTES = 32 * sizeof(uint64_t);
    static constexpr int THREADS = 32 * Spec::WARPS;
    static constexpr int SHARED_BYTES = REDUCTION_BYTES + Spec::OP_BYTES;
    static_assert(std::is_empty_v<Shared> || sizeof(Shared) <= Spec::OP_BYTES);

    static LUCE_INLINE int items(const Counts& bound) { return Op::items(counts_for<Spec>(bound)); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        wait();
        if (item >= items(pass.counts())) return;
        BatchView view = {const_cast<Counts&>(pass.counts()), const_cast<luce_sequence*>(pass.sequences),
                          const_cast<luce_token*>(pass.tokens), pass.outputs, pass.sampled, pass.trees, pass.pages};
        ThreadGroup<Shared, Spec::WARPS> group = {pass, view,
                                                  *reinterpret_cast<Shared*>(shared_memory() + REDUCTION_BYTES),
                                                  reinterpret_cast<uint64_t*>(shared_memory())};
        Op::run(group, operands, item);
    }
};
