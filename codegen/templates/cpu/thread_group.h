// Runs a portable op (common/work.h) on the CPU, where a thread group is one thread of the pool.
#pragma once
#include "common/work.h"
#include "cpu/pass.h"
#include "cpu/rotary.h"

#define GROUP_FUNCTION inline
#define INDEX_SCORER "cpu/index_scorer.h"

template <class Shared>
struct ThreadGroup {
    BatchView& batch;
    Shared& shared;

    template <class Visit>
    LUCE_INLINE void for_each(int count, Visit visit) const {
        for (int i = 0; i < count; i++) visit(i);
    }

    template <int COUNT, class Visit>
    LUCE_INLINE void for_each(Visit visit) const {
        for_each(COUNT, visit);
    }

    template <class Visit>
    LUCE_INLINE void for_each_summand(int count, Visit visit) const {
        for_each(count, visit);
    }

    bool is_leader() const { return true; }
    void sync() const {}
    int atomic_increment(int32_t& counter) const { return __atomic_fetch_add(&counter, 1, __ATOMIC_RELAXED); }
    void shared_max(uint32_t& word, uint32_t value) const { word = maximum(word, value); }

    template <class T>
    T reduce_sum(T value) const {
        return value;
    }
    template <class T>
    T reduce_max(T value) const {
        return value;
    }
};

template <class Layout>
struct Input {
    const float* values;

    template <class ThreadGroup>
    LUCE_INLINE float at(const ThreadGroup&, int token, int column) const {
        return values[size_t(token) * Layout::STRIDE + buffer_column<Layout>(column)];
    }
};

template <template <class> class Kernel, class Spec>
void run_portable(const Pass& pass, void* const* pointers) {
    using Op = Kernel<Spec>;
    luce_batch& batch = pass.batch;
    auto operands = operands_of<Spec>(pointers);
    Counts counts = {batch.token_count, batch.output_count, batch.sequence_count};
    BatchView view = {counts, const_cast<luce_sequence*>(batch.sequences), const_cast<luce_token*>(batch.tokens),
                      batch.outputs, pass.sampled, pass.trees, batch.pages};
    int items = Op::items(counts_for<Spec>(counts));
    int items_per_task = ceil_div(items, 4 * pass.pool.threads());
    if (items == 0) return;
    pass.pool.run(ceil_div(items, items_per_task), [&](int task, int) {
        typename Op::Shared shared;
        ThreadGroup<typename Op::Shared> group = {view, shared};
        for (int item = task * items_per_task; item < std::min(items, (task + 1) * items_per_task); item++)
            Op::run(group, operands, item);
    });
    batch.token_count = counts.tokens;
    batch.output_count = counts.outputs;
}
