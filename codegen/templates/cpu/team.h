// Runs a portable op (common/work.h) on the CPU, where a team is one thread of the pool.
#pragma once
#include "common/work.h"
#include "cpu/pass.h"

#define TEAM_CODE inline

template <class Shared>
struct Team {
    Work& work;
    Shared& shared;

    template <class Visit>
    LUCE_INLINE void each(int count, Visit visit) const {
        for (int i = 0; i < count; i++) visit(i);
    }

    bool leads() const { return true; }
    void sync() const {}
    int count_up(int32_t& counter) const { return __atomic_fetch_add(&counter, 1, __ATOMIC_RELAXED); }

    template <class T>
    T sum(T value) const { return value; }
    template <class T>
    T highest(T value) const { return value; }
};

template <class Layout>
struct Input {
    const float* values;

    template <class Team>
    LUCE_INLINE float at(const Team&, int row, int column) const { return values[size_t(row) * Layout::STRIDE + column]; }
};

template <class Op>
void run_in_teams(const Pass& pass, const Operand* at) {
    luce_batch& batch = pass.batch;
    typename Op::Operands operands;
    memcpy(&operands, at, sizeof operands);
    Counts counts = {batch.row_count, batch.output_count, batch.sequence_count};
    Work work = {counts, const_cast<luce_sequence*>(batch.sequences), const_cast<luce_row*>(batch.rows), pass.drawn, pass.trees};
    int items = Op::items(counts), share = ceil_div(items, 4 * pass.pool.threads());
    if (items == 0) return;
    pass.pool.run(ceil_div(items, share), [&](int task, int) {
        typename Op::Shared shared;
        Team<typename Op::Shared> team = {work, shared};
        for (int item = task * share; item < std::min(items, (task + 1) * share); item++) Op::run(team, operands, item);
    });
    batch.row_count = counts.rows;
    batch.output_count = counts.outputs;
}
