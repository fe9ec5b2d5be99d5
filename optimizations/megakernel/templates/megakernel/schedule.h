// Assigns the work items of some consecutive stages to the Megakernel's blocks, and checks that they cannot deadlock.
//
// A GEMM's items start at the first block. The small ops before a GEMM go to the last blocks, with the nearest op last
// of all. Those blocks have the least of the GEMM to do, often none, so the others prefetch its weights undisturbed.
#pragma once
#include <algorithm>

#include "gpu/runtime/executor.h"
#include "megakernel/variant.h"

struct Schedule {
    std::vector<Instruction> instructions;
    std::vector<Dependency> further_waits;
    std::vector<uint16_t> lists;
    int list_length;

    // `stages` has a bit for each stage to run.
    Schedule(const Device& device, const Variant& variant, unsigned stages, const Counts& bound,
             const Counts& draft_bound, int blocks)
        : blocks_(blocks) {
        int skipped = 0;
        for (const StepCall& step_call : variant.calls) {
            if (!(stages >> step_call.stage & 1)) {
                skipped += instructions.empty();
                continue;
            }
            const Call& call = STAGES[step_call.stage].calls[step_call.index];
            Instruction instruction = {call.kernel, int(instructions.size()) + 1};
            instruction.is_draft = step_call.stage == DRAFT;
            instruction.writes_batch = step_call.writes_batch;
            // A call with no work still passes its own dependencies on.
            instruction.items = std::max(1, variant.items(call.kernel, instruction.is_draft ? draft_bound : bound));
            instruction.timestamp = step_call.index + (step_call.stage == HEAD) * STAGES[BODY].calls.size();
            instruction.operands = device.operands_of(call);
            if (step_call.batch_writer >= skipped) instruction.batch_writer = on(step_call.batch_writer - skipped);
            for (int position : step_call.waits)
                if (position >= skipped) add_wait(instruction, on(position - skipped));
            instructions.push_back(instruction);
        }
        assign_blocks(variant);
        require_no_deadlock();
    }

private:
    Dependency on(int call) const { return {call + 1, uint32_t(std::min(instructions.at(call).items, blocks_))}; }

    void add_wait(Instruction& instruction, const Dependency& dependency) {
        const int i = instruction.wait_count++;
        if (i < Instruction::INLINE_WAITS) instruction.waits[i] = dependency;
        else {
            instruction.first_further_wait = int(further_waits.size()) - i;
            further_waits.push_back(dependency);
        }
    }

    void assign_blocks(const Variant& variant) {
        int first_block = 0;
        for (auto instruction = instructions.rbegin(); instruction != instructions.rend(); ++instruction) {
            first_block = (first_block + blocks_ - instruction->items % blocks_) % blocks_;
            if (variant.is_gemm(instruction->kernel)) first_block = 0;
            instruction->first_block = first_block;
        }
        const uint16_t end = instructions.size();
        list_length = end + 2;
        lists.assign(size_t(blocks_) * list_length, end);
        for (int block = 0; block < blocks_; block++) {
            uint16_t* list = &lists[size_t(block) * list_length];
            for (int i = 0; i < end; i++)
                if ((block + blocks_ - instructions[i].first_block) % blocks_ < instructions[i].items) *list++ = i;
        }
        instructions.push_back({});
    }

    // Plays the blocks' lists against the counters. A counter only grows, so if this order finishes, every order does.
    void require_no_deadlock() const {
        std::vector<uint32_t> counters(instructions.size() + 1);
        auto is_met = [&](const Dependency& dependency) { return counters.at(dependency.call) == dependency.blocks; };
        auto is_ready = [&](const Instruction& instruction) {
            bool ready = is_met(instruction.batch_writer);
            for (int i = 0; i < instruction.wait_count; i++) ready &= is_met(instruction.wait(i, further_waits.data()));
            return ready;
        };
        std::vector<const uint16_t*> next(blocks_);
        for (int block = 0; block < blocks_; block++) next[block] = &lists[size_t(block) * list_length];
        for (bool progress = true, finished = false; !finished;) {
            if (!progress)
                throw std::logic_error("the Megakernel's schedule would deadlock; set megakernel.enabled=false");
            progress = false;
            finished = true;
            for (const uint16_t*& index : next) {
                for (; instructions[*index].items > 0 && is_ready(instructions[*index]); index++) {
                    counters[instructions[*index].call]++;
                    progress = true;
                }
                finished &= instructions[*index].items == 0;
            }
        }
    }

    int blocks_;
};
